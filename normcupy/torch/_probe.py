"""Tests whether a module computes what a replacement does, without touching the module.

The test runs on a twin: the same class and attributes, on the CPU, with random parameters and cheap
stand-ins for heavy children. So a weight that happens to be all ones hides nothing.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

# float32 errs by about 1e-6; the two GELUs, the closest rivals, differ by 2e-4.
_TOLERANCE = 2e-5
# From where eps decides the result to where a clamp would.
_SCALES = (1e-4, 3e-3, 0.1, 1.0, 3.0, 30.0, 1e3)
_MODULE_STATE = frozenset(vars(nn.Module())) | {"forward", "_apply_gate"}


class Swap(NamedTuple):
    """`function(module, *args)` gives the result, or NotImplemented for a call beyond it."""

    function: Any
    description: str
    absorbed: tuple[str, ...] = ()  # children that it no longer calls


class Unrecognised(Exception):
    """The message says why the module is left alone."""


class Replacement:
    """Marks what `patch` puts in a method's place."""


def is_wrapped(module: nn.Module, method: str = "forward") -> bool:
    """Whether anything but `patch` has replaced a method on this instance."""
    if method not in module.__dict__:
        return False
    own = module.__dict__[method]
    return not isinstance(own, Replacement) and getattr(own, "__func__", None) is not getattr(
        type(module), method
    )


def is_observed(module: nn.Module) -> bool:
    """Whether anything would notice that the module was not called."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    ) or is_wrapped(module)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """The same random numbers each time, and nothing of the caller's modes or random state."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def samples(*shape: int) -> torch.Tensor:
    """A batch of arrays of that shape, one at each scale, off centre."""
    scales = torch.tensor(_SCALES, dtype=torch.float32).reshape(-1, *[1] * len(shape))
    return (random(len(_SCALES), *shape) + 0.5) * scales


def is_projection(module: nn.Module) -> bool:
    return isinstance(getattr(module, "out_features", None), int)


class Projection(nn.Module):
    """A random linear map of low rank, which takes any width."""

    def __init__(self, out_features: int) -> None:
        super().__init__()
        self.out_features = out_features
        self.weight = nn.Parameter(random(8, out_features) / 3)
        self._inward: dict[int, torch.Tensor] = {}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        width = x.shape[-1]
        inward = self._inward.setdefault(width, random(width, 8) / width**0.5)
        return x @ inward.to(self.weight.dtype) @ self.weight


class _Dropout(nn.Module):
    """Repeatable, and commutes with nothing, so that its place in a block shows."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 0.7 * x.flip(-1) + 0.2 * x.abs()


def _parameter_values(shape: Sequence[int]) -> torch.Tensor:
    """Near 1, with the outliers that trained weights have."""
    values = 1 + random(*shape) / 2
    values.view(-1)[3::16] *= 40
    values.view(-1)[7::16] *= -10
    return values


def own_attributes(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in _MODULE_STATE}


def twin(module: nn.Module, **stand_ins: nn.Module) -> nn.Module:
    if module._buffers:
        raise Unrecognised("it has buffers")
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    vars(copy).update(own_attributes(module))
    for name, parameter in module._parameters.items():
        # An experts' module has huge parameters that the probed method does not read.
        copy._parameters[name] = None
        if parameter is not None and parameter.numel() < 1 << 22:
            copy._parameters[name] = nn.Parameter(_parameter_values(parameter.shape))
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else stand_ins.get(name) or _stand_in(child)
    return copy


def _stand_in(child: Any) -> nn.Module:
    if is_projection(child):
        return Projection(child.out_features)
    if isinstance(child, nn.Dropout):
        return _Dropout()
    if isinstance(getattr(child, "out_channels", None), int):
        return nn.Conv2d(child.in_channels, child.out_channels, 1, dtype=torch.float32)
    return twin(child)


def attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """None if the function does not take these arguments; a stranger's code may raise anything."""
    copies = [a.clone() if isinstance(a, torch.Tensor) else a for a in arguments]
    try:
        result = function(*copies, **keywords)
    except Exception:
        return None
    overwrote = any(isinstance(a, torch.Tensor) and a._version for a in copies)
    return None if result is NotImplemented or overwrote else result


def _tensors(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple) else [result]


def close(ours: Any, theirs: Any, tolerance: float = _TOLERANCE) -> bool:
    """Sample by sample, so that large ones do not hide small ones."""
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return ours is None and theirs is None
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    rows = len(_SCALES) if ours.shape[:1] == (len(_SCALES),) else 1
    error, size = (t.double().reshape(rows, -1).norm(dim=1) for t in (ours - theirs, theirs))
    return bool((error <= tolerance * size).all())


def _gradients(result: Any, leaves: Sequence[torch.Tensor]) -> Sequence[Any]:
    waves = (
        torch.arange(t.numel(), dtype=t.dtype).reshape(t.shape).sin() for t in _tensors(result)
    )
    loss = sum((t * wave).sum() for t, wave in zip(_tensors(result), waves, strict=True))
    return torch.autograd.grad(loss, leaves, allow_unused=True, retain_graph=True)  # type: ignore[arg-type]


def _agree(ours: Any, theirs: Any, leaves: Sequence[torch.Tensor]) -> bool:
    if (
        ours is None
        or type(ours) is not type(theirs)
        or len(_tensors(ours)) != len(_tensors(theirs))
    ):
        return False
    if not all(map(close, _tensors(ours), _tensors(theirs))):
        return False
    # Equal values leave only a stopped or altered gradient to find, and sums of gradients cancel.
    found = attempt(
        lambda: list(zip(_gradients(ours, leaves), _gradients(theirs, leaves), strict=True))
    )
    return bool(found) and all(close(a, b, 500 * _TOLERANCE) for a, b in found)


def first_match(
    module: nn.Module, original: Callable[..., Any], arguments: Sequence[Any], swaps: Iterable[Swap]
) -> Swap | None:
    """The first that gives a twin's values and gradients, in training and in evaluation."""
    leaves = [a.requires_grad_() for a in arguments if isinstance(a, torch.Tensor)]
    leaves += module.parameters()
    expected = [attempt(original, module.train(mode), *arguments) for mode in (True, False)]
    if expected[0] is None or expected[1] is None:
        return None
    for swap in swaps:
        if all(
            _agree(attempt(swap.function, module.train(mode), *arguments), theirs, leaves)
            for mode, theirs in zip((True, False), expected, strict=True)
        ):
            return swap
    return None
