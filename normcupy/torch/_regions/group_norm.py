"""GroupNorm, with the biases before it and the modulation and activation after it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from normcupy import norms
from normcupy.torch._regions import layout
from normcupy.torch._regions.direct import OneCall
from normcupy.torch._regions.gated import activation_of
from normcupy.torch._regions.nodes import (
    add_bias,
    either_way,
    is_number,
    name_of,
    parse,
    plus_number,
    uncast,
)
from normcupy.torch._regions.region import ROUNDS_ON_THE_WAY, Dtypes, Pattern, rounds_only_to

_ACTIVATIONS = {
    ("swiglu", ()): "silu",
    ("reglu", ()): "relu",
    ("geglu", (("approximate", "none"),)): "gelu",
    ("geglu", (("approximate", "tanh"),)): "gelu_tanh",
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class _GroupNorm:
    groups: int
    eps: float
    activation: Any = None
    scale_offset: float = 0.0
    embeds: bool = False
    any_layout: bool = False  # whether nothing can tell the result's strides

    def describe(self, dtypes: Dtypes) -> str:
        options = [f"activation={self.activation}"] * bool(self.activation)
        options += ["with the time embedding"] * self.embeds
        return f"group_norm({', '.join(options)})" if options else "group_norm"

    def prepare(self, dtypes: Dtypes, *operands: Any) -> Callable[..., Any] | str:
        x, weight, bias, conv_bias, addend, scale, shift = operands
        if not rounds_only_to(dtypes):
            return ROUNDS_ON_THE_WAY
        if (
            x.ndim < 2
            or x.shape[1] % self.groups
            or (conv_bias is not None and x.ndim != 4)
            or any(p is not None and p.shape != x.shape[1:2] for p in (weight, bias, conv_bias))
            or any(p is not None and not _is_by_channel(p, x) for p in (addend, scale, shift))
        ):
            return "its operands' shapes are not those of a GroupNorm"

        # Ours keeps x's layout. torch's is row-major, but for channels-last images on the CPU.
        memory_format = torch.contiguous_format
        if not x.is_cuda and x.ndim in _CHANNELS_LAST:
            if layout.has_channels_last(x):
                memory_format = _CHANNELS_LAST[x.ndim]
            elif x.is_contiguous() and x.stride(-1) != 1:  # only its axes of length 1 tell
                return "its input's memory format is ambiguous"
        keeps_layout = self.any_layout and x.is_cuda
        # The compiler runs convolutions channels-last, and would transpose around each norm.
        converts = keeps_layout and x.ndim == 4 and torch.compiler.is_compiling()
        dtype = dtypes.result

        modulated = addend is not None or scale is not None
        restores = not keeps_layout and not x.is_contiguous(memory_format=memory_format)

        def run(x: Any, weight: Any, bias: Any, pre_bias: Any, *rest: Any) -> Any:
            if modulated:
                weight, bias, pre_bias = self._folded(x, weight, bias, pre_bias, *rest[:3])
            if converts:
                x = x.contiguous(memory_format=torch.channels_last)
            y = norms.group_norm(
                x, self.groups, weight, bias, eps=self.eps, activation=self.activation,
                pre_bias=pre_bias, dtype=dtype,
            )  # fmt: skip
            return y.contiguous(memory_format=memory_format) if restores else y

        return run if modulated or converts or restores else OneCall(run)

    def _folded(self, x: Any, weight: Any, bias: Any, pre_bias: Any, *by_sample: Any) -> Any:
        """The three parameters, with the addend and the modulation in them."""
        addend, scale, shift = by_sample
        if addend is not None:  # one rounding, where the original has two
            addend = addend.reshape(-1, x.shape[1])
            pre_bias = addend if pre_bias is None else addend + pre_bias
        if scale is not None and shift is not None:
            scale, shift = _by_channel(scale, x) + self.scale_offset, _by_channel(shift, x)
            weight = scale if weight is None else scale * weight
            bias = shift if bias is None else torch.addcmul(shift, scale, bias)
        return weight, bias, pre_bias


def _is_by_channel(parameter: Any, x: Any) -> bool:
    """Whether it broadcasts as (N, C, 1, ...) or (1, C, 1, ...)."""
    if parameter.ndim not in (x.ndim - 1, x.ndim):
        return False
    samples, channels, *rest = (1,) * (x.ndim - parameter.ndim) + tuple(parameter.shape)
    fits = channels == x.shape[1] and (not layout.likely(samples != 1) or samples == x.shape[0])
    return fits and all(size == 1 for size in rest)


def _by_channel(parameter: Any, x: Any) -> Any:
    """As (N, C), wide enough to be combined with other parameters without rounding."""
    return parameter.reshape(-1, x.shape[1]).to(torch.promote_types(parameter.dtype, torch.float32))


def _hides_layout(node: Node) -> bool:
    """Whether the graph's results have the same strides whatever the node's are."""

    def hides(user: Node) -> bool:
        name = name_of(user)
        if name == "add" and user.args[0] is not node:  # a sum has its first operand's layout
            return name_of(user.args[0]) in (None, "conv2d")
        passes_on = name in ("add", "add_bias", "conv2d", "dropout") and _hides_layout(user)
        return name == "group_norm" or user.target is _convolve_as_row_major or passes_on

    return all(map(hides, node.users))


def _convolve_as_row_major(x: Any, weight: Any, *rest: Any) -> Any:
    """With the strides that follow from torch's GroupNorm, whose CUDA results are row-major."""
    last = weight.is_contiguous(memory_format=torch.channels_last)
    if not x.is_cuda or x.is_contiguous() or (last and not weight.is_contiguous()):
        return torch.conv2d(x, weight, *rest)
    if weight.is_contiguous() and not last and weight.shape[0] < weight.shape[1]:
        return torch.conv2d(x, weight, *rest).contiguous()
    return torch.conv2d(x.contiguous(), weight, *rest)


def hide_layouts_behind_convolutions(graph: Graph) -> None:
    """A decoder's last convolution leaves few channels, which are much cheaper to transpose."""
    for node in graph.nodes:
        if (arguments := parse(node, "conv2d")) and not node.kwargs and not _hides_layout(node):
            x = arguments[0]
            if parse((activation_of(x) or [x])[0], "group_norm"):
                node.target = _convolve_as_row_major


def split_convolution_biases(graph: Graph) -> None:
    """A convolution's bias is a pass of its own, which the GroupNorm that follows can spare."""
    for node in list(graph.nodes):
        source = (parse(node, "group_norm") or [None])[0]
        if (added := parse(source, "add")) and len(source.users) == 1:
            source = added[0]
        arguments = parse(source, "conv2d")
        if arguments and arguments[2] is not None and len(source.users) == 1:
            with graph.inserting_before(source):
                unbiased = (*arguments[:2], None, *arguments[3:])
                bare = graph.create_node(source.op, source.target, unbiased, {}, f"bare_{source}")
            bare.meta.update(source.meta)
            source.target, source.args, source.kwargs = add_bias, (bare, arguments[2]), {}


def _sources(x: Node) -> Iterator[tuple[Node, Any, Any]]:
    """(x, the convolution's bias, an addend)."""
    added = parse(x, "add")
    # Only what was indexed or unsqueezed to broadcast is likely to be one value a channel.
    if added and isinstance(added[0], Node) and name_of(added[1]) in ("getitem", "unsqueeze"):
        if biased := parse(added[0], "add_bias"):
            yield biased[0], biased[1], added[1]
        yield added[0], None, added[1]
    if biased := parse(x, "add_bias"):
        yield biased[0], biased[1], None
    yield x, None, None


def _modulations(node: Node) -> Iterator[tuple[Node, Any, float, Any]]:
    """(what is modulated, the scale, its offset, the shift)."""
    for scaled, shift in either_way(node, "add"):
        for normalized, factor in either_way(scaled, "mul"):
            scale, offset = plus_number(factor)
            if isinstance(scale, Node) and isinstance(shift, Node):
                yield uncast(normalized), scale, offset, shift
    yield node, None, 0.0, None


def patterns(root: Node) -> Iterator[Pattern]:
    """The larger come first."""

    def pattern(norm: _GroupNorm, *tensors: Any) -> Pattern:
        return Pattern(lambda _: norm, tensors)

    node, activation = uncast(root), None
    if activated := activation_of(node):
        node, activation = activated[0], _ACTIVATIONS.get(activated[1:])
        if activation is None:
            return
    for normalized, scale, offset, shift in _modulations(node):
        if not (arguments := parse(normalized, "group_norm")):
            continue
        source, groups, weight, bias, eps = arguments
        if type(groups) is not int or groups < 1 or not is_number(eps) or eps < 0:
            continue
        norm = _GroupNorm(groups, eps, activation, offset, any_layout=_hides_layout(root))
        for x, conv_bias, addend in _sources(uncast(source)):
            embeds = addend is not None or scale is not None
            tensors = (x, uncast(weight), uncast(bias), conv_bias, addend, scale, shift)
            yield pattern(replace(norm, embeds=embeds), *tensors)
