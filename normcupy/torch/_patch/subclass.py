"""Puts a stand-in in place of each of some of a module's methods.

The method goes on a subclass of the same name. One kept on the instance would have to refer to that
instance, and would go on running its weights in every shallow copy, such as DataParallel's.
"""

import contextlib
import copy
import copyreg
import functools
import importlib
import sys
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import nn
from torch.compiler import is_dynamo_compiling

# On a method that `patch` made, this attribute holds the original class.
_ORIGINAL = "_normcupy_original"
_STAND_INS = "_normcupy_stand_ins"  # A module keeps its stand-ins here, by their methods.
_REGISTRY = "diffusers.hooks._helpers"
_subclasses: weakref.WeakValueDictionary[Any, type] = weakref.WeakValueDictionary()


def unpatched(kind: type, method: str) -> type:
    """Gives the class whose own code this method runs."""
    found = getattr(kind, method)
    return getattr(found.fget if isinstance(found, property) else found, _ORIGINAL, kind)


class StandIn(Protocol):
    method: str

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Gives the method's result, or NotImplemented if its own code must run. For a property,
        it is given the usual value and gives the one to use."""


class _Blank:
    """This makes the empty instance that a copy starts from. A pickle's is of the original class,
    so that a saved model needs nothing of normcupy's."""

    def __init__(self, kind: type, stand_ins: dict[str, StandIn]) -> None:
        self._kind, self._stand_ins = kind, stand_ins

    def __call__(self) -> Any:
        module: Any = object.__new__(self._kind)
        vars(module)[_STAND_INS] = copy.deepcopy(self._stand_ins)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        reconstruct = copyreg._reconstructor  # type: ignore[attr-defined]
        return functools.partial, (reconstruct, self._kind.__base__, object, None)


def _override(original: Any, subclass: Any, twin: Any, name: str) -> Any:
    # The methods never name `original`, since Dynamo cannot look into a class that `allow_in_graph`
    # has marked. They reach its code through `super`, or through `twin`, an empty subclass.
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            stand_in = stand_in_of(self, name)
            if stand_in and (result := stand_in.run(self, args, kwargs)) is not NotImplemented:
                return result
        return getattr(super(subclass, self), name)(*args, **kwargs)

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Does what `method` does, for the usual name. Under torch.compile, Dynamo would guard each
        of `method`'s free variables in every call."""
        if not is_dynamo_compiling():
            stand_in = stand_in_of(self, "forward")
            if stand_in and (result := stand_in.run(self, args, kwargs)) is not NotImplemented:
                return result
        # Dynamo guards this once for the class, and `super` once for each instance.
        elif type(self) is subclass:
            return twin.forward(self, *args, **kwargs)
        if not isinstance(self, subclass):  # Another library's wrapper has outlived the patch.
            return twin.forward(self, *args, **kwargs)
        return super(subclass, self).forward(*args, **kwargs)

    def getter(self: Any) -> Any:
        if is_dynamo_compiling():
            return own_code(self)
        value, stand_in = getattr(super(subclass, self), name), stand_in_of(self, name)
        return stand_in.run(self, (value,), {}) if stand_in else value

    own = getattr(original, name)
    is_property = isinstance(own, property)
    own_code = own.fget if is_property else own
    chosen: Any = getter if is_property else forward if name == "forward" else method
    # Dynamo counts compilations and sizes by code object and name, so classes must not share them.
    chosen.__code__ = chosen.__code__.replace(co_name=f"{original.__name__}_{name}")
    setattr(functools.wraps(own_code)(chosen), _ORIGINAL, original)
    return own.getter(chosen) if is_property else chosen


def _make_subclass(original: Any, methods: Sequence[str]) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        usual = original.__reduce_ex__(self, max(protocol, 2))
        # Another subclass is over ours, or the class has its own way of being copied.
        if usual[1] != (subclass,):
            return usual
        state = {key: value for key, value in usual[2].items() if key != _STAND_INS}
        return _Blank(subclass, vars(self).get(_STAND_INS, {})), (), state

    names = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    twin = type(original)(original.__name__, (original,), {**names})
    subclass: Any = type(original)(
        original.__name__, (original,), {**names, "__reduce_ex__": reduce}
    )
    for name in methods:
        setattr(subclass, name, _override(original, subclass, twin, name))
    return subclass


def _is_own_method(module: nn.Module, value: Any, name: str) -> bool:
    own = isinstance(value, types.MethodType) and value.__self__ is module
    return own and value.__func__ is getattr(type(module), name)


def _entry_point(module: nn.Module, name: str) -> str:
    """Names the attribute through which a call reaches this method. accelerate's hooks wrap
    `forward` on the instance, and call `_old_forward`."""
    hooked = name == "forward" and {"forward", "_hf_hook", "_old_forward"} <= vars(module).keys()
    return "_old_forward" if hooked else name


def would_be_called(module: nn.Module, name: str) -> bool:
    """Whether a call of this method reaches the class's."""
    entry = _entry_point(module, name)
    return entry not in vars(module) or _is_own_method(module, vars(module)[entry], name)


def _change_class(module: nn.Module, kind: type, methods: Iterable[str]) -> None:
    own = vars(module).items()
    bound = {
        key: name for name in methods for key, each in own if _is_own_method(module, each, name)
    }
    module.__class__ = kind
    vars(module).update({k: types.MethodType(getattr(kind, n), module) for k, n in bound.items()})


class _ByOriginalClass(dict[type, Any]):
    """In this table, our subclasses find the entries of their originals."""

    def _key(self, kind: Any) -> Any:
        is_ours = not super().__contains__(kind) and kind in _subclasses.values()
        return kind.__base__ if is_ours else kind

    def __contains__(self, kind: object) -> bool:
        return super().__contains__(self._key(kind))

    def __getitem__(self, kind: type) -> Any:
        return super().__getitem__(self._key(kind))


def tell_diffusers(model: nn.Module) -> None:
    """Lets diffusers find our subclasses. Its step caches and its layer skipping look a block up by
    its exact class."""
    if _REGISTRY in sys.modules or any(
        m.__module__.startswith("diffusers.") for m in model.modules()
    ):
        with contextlib.suppress(ImportError, AttributeError):  # Older versions have no such table.
            registry = importlib.import_module(_REGISTRY).TransformerBlockRegistry
            registry._registry = _ByOriginalClass(registry._registry)


def stand_ins_of(module: nn.Module) -> dict[str, StandIn] | None:
    return vars(module).get(_STAND_INS)


def stand_in_of(module: nn.Module, method: str) -> StandIn | None:
    found = module.__dict__.get(_STAND_INS)
    return found.get(method) if found else None


def install(module: nn.Module, *stand_ins: StandIn) -> None:
    kind = type(module)
    by_method = {each.method: each for each in stand_ins}  # A later one replaces an earlier.
    if new := tuple(each for each in by_method if unpatched(kind, each) is kind):
        key = kind, new
        subclass = _subclasses.get(key) or _subclasses.setdefault(key, _make_subclass(*key))
        _change_class(module, subclass, new)
    vars(module)[_STAND_INS] = by_method


def remove(module: nn.Module) -> None:
    """Removes a module's stand-ins. If another subclass has been put over ours, as FSDP's is, ours
    stays and does nothing."""
    methods, kind = vars(module).pop(_STAND_INS, ()), type(module)
    if own := [each for each in methods if unpatched(kind, each) is kind.__base__]:
        _change_class(module, unpatched(kind, own[0]), own)
