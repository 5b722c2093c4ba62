"""Recognises diffusers' ResNet blocks and adaptive LayerNorms."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from normcupy import norms
from normcupy.torch import _probe
from normcupy.torch._modules import group_forward, result_dtype
from normcupy.torch._probe import Swap, Unrecognised

_CONDITION_WIDTH = 8


def _resnet_forward(
    block: Any, input_tensor: Any, temb: Any = None, *args: Any, **kwargs: Any
) -> Any:
    projects = block.time_emb_proj is not None
    modulates = block.time_embedding_norm == "scale_shift"
    if args or kwargs or projects != (temb is not None) or (modulates and not projects):
        return NotImplemented
    x = input_tensor
    if projects and (temb.ndim != 2 or len(temb) not in (1, len(x))):
        return NotImplemented
    if x.is_cuda and torch.compiler.is_compiling():
        # The compiler runs convolutions channels-last, and would transpose around each norm.
        x = x.contiguous(memory_format=torch.channels_last)

    hidden = group_forward(block.norm1, x, activation="silu")
    # The convolution's bias, like the time embedding, is a pass that the norm can spare.
    conv, options = block.conv1, {}
    if type(conv) is nn.Conv2d and conv.bias is not None and not _probe.is_observed(conv):
        hidden, options["pre_bias"] = conv._conv_forward(hidden, conv.weight, None), conv.bias
    else:
        hidden = conv(hidden)
    if projects:
        embedding = block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))
        embedding = embedding.to(torch.promote_types(embedding.dtype, torch.float32))
        if modulates:
            scale, shift = embedding.chunk(2, dim=1)
            options["weight"] = block.norm2.weight * (1 + scale)
            options["bias"] = block.norm2.bias * (1 + scale) + shift
        else:
            options["pre_bias"] = embedding + options["pre_bias"] if options else embedding
    hidden = group_forward(block.norm2, hidden, activation="silu", **options)

    hidden = block.conv2(block.dropout(hidden))
    total = (x if block.conv_shortcut is None else block.conv_shortcut(x)) + hidden
    return total if block.output_scale_factor == 1 else total / block.output_scale_factor


def is_resnet_candidate(module: nn.Module) -> bool:
    children = module._modules
    return "nonlinearity" in children and all(
        isinstance(children.get(name), nn.GroupNorm) for name in ("norm1", "norm2")
    )


def recognise_resnet(module: Any) -> Swap:
    if (
        getattr(module, "upsample", None) is not None
        or getattr(module, "downsample", None) is not None
    ):
        raise Unrecognised("it resamples; its norms are patched alone")
    x = _probe.samples(module.norm1.num_channels, 3, 4)
    embeds = getattr(module, "time_emb_proj", None) is not None
    description = f"group_norm(activation=silu{', with the time embedding' * embeds}) twice"
    swap = Swap(_resnet_forward, description, ("norm1", "norm2", "nonlinearity"))
    arguments = [x, _probe.random(len(x), _CONDITION_WIDTH) if embeds else None]
    if not _probe.first_match(_probe.twin(module), type(module).forward, arguments, [swap]):
        raise Unrecognised("its results differ from a ResNet block's; its norms are patched alone")
    return swap


class _AdaNorm(NamedTuple):
    """norm(x) * (1 + scale) + shift, from the first two chunks of linear(silu(condition))."""

    names: tuple[str, ...]  # of forward's arguments; the first is x and the last the condition
    chunks: int
    scale_first: bool
    casts: bool = False  # the condition, to x's dtype

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        x, condition = given.get(self.names[0]), given.get(self.names[-1])
        if (
            len(args) > len(self.names)
            or any(name not in self.names for name in kwargs)
            or x is None
        ):
            return NotImplemented
        if getattr(module, "emb", None) is not None:
            options = (
                {"hidden_dtype": given.get("hidden_dtype")} if "hidden_dtype" in self.names else {}
            )
            labels = [given.get(name) for name in self.names[1:-1] if name not in options]
            condition = module.emb(*labels, **options)
        if (
            condition is None
            or x.ndim != 3
            or condition.ndim != 2
            or len(condition) not in (1, len(x))
        ):
            return NotImplemented

        condition = module.silu(condition)
        first, second, *rest = module.linear(
            condition.to(x.dtype) if self.casts else condition
        ).chunk(self.chunks, 1)
        scale, shift = (first, second) if self.scale_first else (second, first)
        dtype = torch.promote_types(result_dtype("layer_norm", x), scale.dtype)
        y = norms.layer_norm(
            x, scale[:, None], shift[:, None], eps=module.norm.eps, weight_offset=1.0, dtype=dtype
        )
        return (y, *rest) if rest else y


class _Embedding(nn.Module):
    """Depends on each of its arguments, and on their order."""

    def forward(self, *labels: torch.Tensor, hidden_dtype: Any = None) -> Any:
        return sum((position + 1) * label for position, label in enumerate(labels))


def is_ada_candidate(module: nn.Module) -> bool:
    return {"linear", "silu", "norm"} <= module._modules.keys()


def recognise_ada(module: Any) -> Swap:
    if not isinstance(module.norm, nn.LayerNorm) or module.norm.weight is not None:
        raise Unrecognised("its norm is not a LayerNorm without parameters, and is patched alone")
    embeds = getattr(module, "emb", None) is not None
    twin = _probe.twin(module, **({"emb": _Embedding()} if embeds else {}))
    names = tuple(inspect.signature(type(module).forward).parameters)[1:]
    x = _probe.samples(3, module.norm.normalized_shape[-1])
    used = [name for name in names[1:-1] if name != "hidden_dtype"] if embeds else names[-1:]
    others = [
        _probe.random(len(x), _CONDITION_WIDTH) if name in used else None for name in names[1:]
    ]

    def swaps() -> Iterator[Swap]:
        for chunks, scale_first in itertools.product((2, 3, 6), (False, True)):
            yield Swap(
                _AdaNorm(names, chunks, scale_first), "layer_norm with its modulation", ("norm",)
            )

    swap = _probe.first_match(twin, type(twin).forward, [x, *others], swaps())
    if swap is None:
        raise Unrecognised(
            "its results differ from an adaptive LayerNorm's; its norm is patched alone"
        )
    wider = [None if other is None else other.double() for other in others]
    ada: Any = swap.function
    casts = _probe.attempt(type(twin).forward, twin, x, *wider) is not None
    return swap._replace(function=ada._replace(casts=casts))
