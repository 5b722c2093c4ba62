"""Captures the function that a transformers model computes its loss with.

Most models get it from a property. Older ones, such as BERT and T5, call `CrossEntropyLoss` in
their `forward`, which is never captured. They are given labels that notice that call.
"""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normcupy._frameworks.torch.private import is_intercepted
from normcupy._frameworks.torch.private.capture import frame_callback
from normcupy._frameworks.torch.storage import is_plain
from normcupy.torch._patch.block import Block
from normcupy.torch._patch.capture import Options
from normcupy.torch._patch.family import Family
from normcupy.torch._patch.report import Reporter
from normcupy.torch._patch.subclass import StandIn, unpatched
from normcupy.torch._rewrite.graph import tensors
from normcupy.torch._rewrite.graph.calls import NAMES

PROPERTY = "loss_function"
_CROSS_ENTROPY = nn.functional.cross_entropy
_KEEP_LABELS = {
    getattr(Tensor, name)
    for name in ("view", "reshape", "flatten", "contiguous", "to", "__getitem__")
}


def has_loss(module: nn.Module) -> bool:
    kind = type(module)
    is_property = isinstance(getattr(kind, PROPERTY, None), property)
    return is_property and "labels" in inspect.signature(kind.forward).parameters


def _has_inline_loss(module: nn.Module) -> bool:
    """Whether the library's own `forward` spells out a loss, and the model predicts tokens."""
    forward = inspect.unwrap(type(module).forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    is_librarys = forward.__module__.startswith("transformers.models.")
    if not is_librarys or "CrossEntropyLoss" not in names or PROPERTY in names:
        return False
    classes = getattr(module.config, "vocab_size", None)
    return any(isinstance(m, nn.Linear) and m.out_features == classes for m in module.modules())


class _Caller(nn.Module):
    """Dynamo traces this module, and so guards the function as it does any other argument."""

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tensors.is_large_count(value.numel())


class _Captured:
    """This calls a loss function through its graph. A user may build another loss on it and store
    that in the model, so it pickles as the function alone."""

    def __init__(self, function: Callable[..., Any], run: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._run = function, run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and any(map(_is_large, (*args, *kwargs.values()))):
            result = self._run((self._function, *args), kwargs)
            if result is not NotImplemented:
                return result
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._function,), 0)


class Loss:
    """This stand-in wraps whichever function the model's property gives."""

    method = PROPERTY

    def __init__(self, reporter: Reporter) -> None:
        self._caller = _Caller()
        self._block = Block(_Caller, "forward", Family("loss", Options()), None, reporter, None)

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        (function,) = args
        # Any other callable may have attributes or hooks that its user needs to reach.
        if not isinstance(function, types.FunctionType | types.MethodType | functools.partial):
            return function
        return _Captured(function, functools.partial(self._block.run, self._caller))


class _Labels(Tensor):
    """Every function that is given these labels runs on the plain tensor. Only a reshaped, sliced
    or moved result is wrapped again."""

    plain: Tensor
    cross_entropy: Callable[..., Any]

    @classmethod
    def around(cls, plain: Tensor, cross_entropy: Callable[..., Any]) -> "_Labels":
        labels = plain.as_subclass(cls)
        labels.plain, labels.cross_entropy = plain, cross_entropy
        return labels

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: list[_Labels] = []

        def unwrapped(value: Any) -> Any:
            if isinstance(value, cls):
                found.append(value)
                return value.plain
            return type(value)(map(unwrapped, value)) if type(value) in (tuple, list) else value

        given, options = unwrapped(args), {k: unwrapped(v) for k, v in (kwargs or {}).items()}
        if not found:  # They are within some other container.
            return Tensor.__torch_function__(func, (Tensor,), args, kwargs)
        result = (found[0].cross_entropy if func is _CROSS_ENTROPY else func)(*given, **options)
        is_labels = func in _KEEP_LABELS and args[0] is found[0] and type(result) is Tensor
        return cls.around(result, found[0].cross_entropy) if is_labels else result


class InlineLoss(Loss):
    """This stand-in calls the model's own `forward`, with its labels wrapped. A call with no labels
    goes to the `other` stand-in for that method, if there is one."""

    method = "forward"

    def __init__(
        self, reporter: Reporter, original: type[nn.Module], other: StandIn | None
    ) -> None:
        super().__init__(reporter)
        self._original, self._other = original, other

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (labels := kwargs.get("labels")) is None and self._other:
            return self._other.run(module, args, kwargs)
        is_usual = type(labels) is Tensor and is_plain(labels) and labels.dtype == torch.int64
        if not is_usual or frame_callback() is not None or is_intercepted():
            return NotImplemented
        # torch would hand the labels a wrapper that has taken its name, which would then run twice.
        if nn.functional.cross_entropy not in NAMES:
            return NotImplemented
        labels = _Labels.around(kwargs["labels"], super().run(module, (_CROSS_ENTROPY,), {}))
        return self._original.forward(module, *args, **kwargs | {"labels": labels})


def stand_in_for(module: nn.Module, reporter: Reporter, forward: StandIn | None) -> Loss:
    if _has_inline_loss(module):
        return InlineLoss(reporter, unpatched(type(module), "forward"), forward)
    return Loss(reporter)
