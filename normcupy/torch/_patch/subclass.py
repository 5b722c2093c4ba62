"""Puts a stand-in, such as a module's programs, in place of one of its methods.

The method goes on a subclass of the same name. One kept on the instance would have to refer to that
instance, and would go on running its weights in every shallow copy, such as DataParallel's.
"""

import copy
import copyreg
import functools
import types
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from normcupy.torch._patch.children import ORIGINAL, unpatched

_COMPILER = vars(torch.compiler)  # read by way of `torch`, it would cost guards that run Python
_PROGRAMS = "_normcupy_programs"
_subclasses: weakref.WeakValueDictionary[Any, type] = weakref.WeakValueDictionary()


def _exporting_flag() -> bool:
    return _COMPILER["_is_exporting_flag"]


# Under torch 2.11's Dynamo the public function is always true, and torch 2.16 has no flag.
_is_exporting = (
    _exporting_flag
    if hasattr(torch.compiler, "_is_exporting_flag")
    else torch.compiler.is_exporting
)


class StandIn(Protocol):
    method: str

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The method's result, or NotImplemented where its own code must run."""


class _Blank:
    """Makes the instance that a copy starts from. That of a pickle is of the original class, so a
    saved model needs nothing of normcupy's."""

    def __init__(self, kind: type, programs: StandIn | None) -> None:
        self._kind, self._programs = kind, programs

    def __call__(self) -> Any:
        module: Any = object.__new__(self._kind)
        vars(module)[_PROGRAMS] = copy.deepcopy(self._programs)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        reconstruct = copyreg._reconstructor  # type: ignore[attr-defined]
        return functools.partial, (reconstruct, self._kind.__base__, object, None)


def _make_subclass(original: Any, name: str, compiled: bool) -> type:
    # Nothing names `original`, since Dynamo cannot look into a class that `allow_in_graph` marks.
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and not (compiled or _is_exporting()):
            return getattr(super(subclass, self), name)(*args, **kwargs)
        programs = self.__dict__.get(_PROGRAMS)
        result = NotImplemented if programs is None else programs.run(self, args, kwargs)
        if result is NotImplemented:
            return getattr(super(subclass, self), name)(*args, **kwargs)
        return result

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The usual case. Dynamo would guard each of `method`'s variables in every call."""
        if not is_dynamo_compiling() or _is_exporting():
            programs = self.__dict__.get(_PROGRAMS)
            if programs and (result := programs.run(self, args, kwargs)) is not NotImplemented:
                return result
        elif type(self) is subclass:  # guarded once for the class; `super` is for each instance
            return twin.forward(self, *args, **kwargs)
        return super(subclass, self).forward(*args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        usual = original.__reduce_ex__(self, max(protocol, 2))
        if usual[1] != (subclass,):  # another subclass is over ours, or it has its own way
            return usual
        state = {key: value for key, value in usual[2].items() if key != _PROGRAMS}
        return _Blank(subclass, vars(self).get(_PROGRAMS)), (), state

    chosen = forward if name == "forward" and not compiled else method
    # Dynamo counts compilations and sizes by code object and name, so classes must not share them.
    chosen.__code__ = chosen.__code__.replace(co_name=f"{original.__name__}_{name}")
    setattr(functools.wraps(getattr(original, name))(chosen), ORIGINAL, original)
    names = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    twin: Any = type(original)(original.__name__, (original,), {**names})
    namespace = {**names, name: chosen, "__reduce_ex__": reduce}
    subclass: Any = type(original)(original.__name__, (original,), namespace)
    return subclass


def _is_own_method(module: nn.Module, value: Any, name: str) -> bool:
    own = isinstance(value, types.MethodType) and value.__self__ is module
    return own and value.__func__ is getattr(type(module), name)


def _entry_point(module: nn.Module, name: str) -> str:
    """accelerate's hooks wrap `forward` on the instance, and call what they have put aside."""
    hooked = name == "forward" and {"forward", "_hf_hook", "_old_forward"} <= vars(module).keys()
    return "_old_forward" if hooked else name


def would_be_called(module: nn.Module, name: str) -> bool:
    """Whether a call of this method reaches the class's."""
    entry = _entry_point(module, name)
    return entry not in vars(module) or _is_own_method(module, vars(module)[entry], name)


def _change_class(module: nn.Module, kind: type, name: str) -> None:
    bound = [key for key, value in vars(module).items() if _is_own_method(module, value, name)]
    module.__class__ = kind
    vars(module).update(dict.fromkeys(bound, types.MethodType(getattr(kind, name), module)))


def install(module: nn.Module, programs: StandIn, compiled: bool) -> None:
    """`compiled` says whether it stands in under torch.compile too."""
    key = (type(module), programs.method, compiled)
    if unpatched(*key[:2]) is type(module):
        subclass = _subclasses.get(key) or _subclasses.setdefault(key, _make_subclass(*key))
        _change_class(module, subclass, programs.method)
    vars(module)[_PROGRAMS] = programs


def remove(module: nn.Module) -> None:
    """Where another subclass has been put over ours, as FSDP's is, ours stays and does nothing."""
    programs, kind = vars(module).pop(_PROGRAMS, None), type(module)
    if programs and unpatched(kind, programs.method) is kind.__base__:
        _change_class(module, kind.__base__, programs.method)
