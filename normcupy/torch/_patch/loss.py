"""Captures the function that a transformers model computes its loss with."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from normcupy.torch._patch.block import Block
from normcupy.torch._patch.capture import Options
from normcupy.torch._patch.family import Family
from normcupy.torch._patch.report import Reporter
from normcupy.torch._rewrite.graph import tensors

PROPERTY = "loss_function"


def has_loss(module: nn.Module) -> bool:
    kind = type(module)
    is_property = isinstance(getattr(kind, PROPERTY, None), property)
    return is_property and "labels" in inspect.signature(kind.forward).parameters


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
