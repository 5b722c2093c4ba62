"""Runs a module's own code so that all it reads is seen and nothing that it does takes effect.

A function can reach state only through its arguments, globals, closure and imports. Here each of
those gives a constant, a symbolic `Value` or an `_Object`, and leaves a guard.
"""

import builtins
import enum
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.fx.node import map_aggregate

from normcupy.torch._patch import children
from normcupy.torch._patch.bytecode import obstacle
from normcupy.torch._patch.guards import MISSING, Guards, Source
from normcupy.torch._patch.symbolic import CONSTANTS, Recorder, Unsupported, Value

_LONGEST_SEQUENCE = 16
# These only compute, and ask a stand-in for all that they need of it.
_PURE = (
    abs, all, any, bool, dict, divmod, enumerate, float, int, len, list, max, min, pow, range,
    reversed, round, slice, sorted, str, sum, tuple, zip, AssertionError, ValueError,
    *(each for each in vars(math).values() if isinstance(each, types.BuiltinFunctionType)),
)  # fmt: skip
# These read torch's state, so a program asks them again in each call.
_QUERIES = (
    torch.finfo, torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype,
    torch.compiler.is_compiling, torch.jit.is_scripting, torch.jit.is_tracing,  # type: ignore[attr-defined]
)  # fmt: skip


def _is_torchs(value: Any) -> bool:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] == "torch"


def _is_definition(value: Any) -> bool:
    """Whether it is shared by all instances, as a function, class or Python module is."""
    is_function = inspect.isroutine(value) and not inspect.ismethod(value)
    return is_function or inspect.isclass(value) or inspect.ismodule(value)


def _is_shape(value: Any) -> bool:
    return (
        type(value) in (tuple, torch.Size)
        and bool(value)
        and all(type(each) is int for each in value)
    )


def _class_has(value: Any, name: str) -> bool:
    return hasattr(type(value), name)


def _among(value: Any, choices: tuple[Any, ...]) -> bool:
    return any(value is each for each in choices)


class _Object:
    """Stands in for a module, a function or any other object."""

    def __init__(self, sandbox: "Sandbox", source: Source) -> None:
        object.__setattr__(self, "parts", (sandbox, source))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # which `isinstance` asks for
            return _Object
        sandbox, source = _parts(self)
        return sandbox.attribute(source, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, source = _parts(self)
        return sandbox.call(source, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        sandbox, source = _parts(self)
        if not (isinstance(source.value, dict) and isinstance(key, str)):
            raise Unsupported(f"indexes a {type(source.value).__name__}")
        sandbox.guards.same_type(source)
        return sandbox.wrap(sandbox.guards.item(source, key))

    def __iter__(self) -> Iterator[Any]:
        sandbox, source = _parts(self)
        if type(source.value) is not nn.ModuleList:
            _Object._refuse(self)
        guards = sandbox.guards
        guards.same_type(source)
        members = guards.attribute(source, "_modules")
        names = guards.same_answer(members, tuple)
        return iter([sandbox.wrap(guards.item(members, name)) for name in names])

    def __bool__(self) -> bool:
        sandbox, source = _parts(self)
        return sandbox.guards.same_answer(source, bool)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Unsupported(f"sets the attribute {name}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported(
            f"uses a {type(_parts(self)[1].value).__name__} in a way we cannot follow"
        )

    __eq__ = __hash__ = __repr__ = __delattr__ = __setitem__ = _refuse


def _parts(stand_in: _Object) -> tuple["Sandbox", Source]:
    return object.__getattribute__(stand_in, "parts")


def _real(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_real, value))
    return _parts(value)[1].value if isinstance(value, _Object) else value


def _refuse_import(name: str, *_: Any) -> NoReturn:
    raise Unsupported(f"imports {name}")


class _Globals(dict[str, Any]):
    def __init__(self, read: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={"__import__": _refuse_import})
        self._read = read

    def __missing__(self, name: str) -> Any:
        return self._read(name)


class _Parent:
    """What `super()` gives."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)


class Sandbox:
    def __init__(self, guards: Guards, recorder: Recorder, call_module: Callable[..., Any]) -> None:
        """`call_module(source, args, kwargs)` gives the result of calling a child."""
        self.guards, self.recorder, self._call_module = guards, recorder, call_module
        self.called: list[Source] = []  # the children that were not traced

    def wrap(self, source: Source) -> Any:
        value, guards = source.value, self.guards
        if isinstance(value, torch.Tensor):
            guards.same_kind(source, torch.Tensor)
            return self.recorder.input(source.name)
        if value is None or value is MISSING or isinstance(value, bool | torch.dtype | enum.Enum):
            guards.same_object(source)
        elif isinstance(value, CONSTANTS) or _is_shape(value):
            guards.same_value(source)
        elif type(value) in (tuple, list) and len(value) <= _LONGEST_SEQUENCE:
            guards.same_kind(source, (tuple, list))
            items = [guards.item(source, i) for i in range(guards.same_answer(source, len))]
            return (tuple if isinstance(value, tuple) else immutable_list)(map(self.wrap, items))
        else:
            if isinstance(value, nn.Module):  # its type matters only once we look inside
                guards.same_kind(source, nn.Module)
            elif _is_definition(value):
                guards.same_object(source)
            else:
                guards.same_type(source)
            return _Object(self, source)
        return value

    def _library_member(self, value: Any) -> Any:
        """torch, math and the builtins are taken to stay as they are."""
        return value if isinstance(value, CONSTANTS) else _Object(self, Source("", value))

    def attribute(self, owner: Source, name: str) -> Any:
        value = owner.value
        if inspect.ismodule(value) and (value is math or _is_torchs(value)):
            if isinstance(getattr(value, name), bool | int | str):  # a setting
                return self.wrap(self.guards.attribute(self.guards.fixed(value), name))
            return self._library_member(getattr(value, name))
        if name.startswith("__") or not (owner.name or inspect.isclass(value)):
            raise Unsupported(f"reads the attribute {name}")
        if not owner.name:
            owner = self.guards.fixed(value)
        if any(owner.route[: len(each.route)] == each.route for each in self.called):
            raise Unsupported(f"reads the {name} of a child that it has called")
        self.guards.same_type(owner)
        if isinstance(member := getattr(type(value), name, None), property):
            self.guards.same_answer(owner, _class_has, name)
            return self.run(member.fget, (_Object(self, owner),), {})
        if isinstance(value, nn.Module) and inspect.isfunction(member) and name not in vars(value):
            # By way of the class, since Dynamo cannot take a bound method apart.
            self.guards.require(f"{self.guards.constant(name)} not in {owner.name}.__dict__")
            kind = children.unpatched(type(value), name)
            if inspect.isfunction(inspect.getattr_static(kind, name)):  # and not a static method
                return lambda *args, **kwargs: self.run_method(owner, kind, name, args, kwargs)
        if name == "training" and isinstance(value, nn.Module):
            # An input, so that one program serves both modes.
            return self.recorder.input(self.guards.attribute(owner, name).name)
        found = self.wrap(self.guards.attribute(owner, name))
        if found is MISSING:
            raise AttributeError(f"{type(value).__name__} has no attribute {name}")
        if not isinstance(found, _Object):
            self.require_no_hooks(f"reads {name}")
        return found

    def require_no_hooks(self, what: str) -> None:
        """A hook on a child that has been called may have changed or kept anything."""
        if any(self.guards.same_answer(each, children.has_hooks) for each in self.called):
            raise Unsupported(f"{what} after calling a child that has hooks")

    def call(self, callee: Source, args: Any, kwargs: dict[str, Any]) -> Any:
        function, guards = callee.value, self.guards
        if isinstance(function, nn.Module):
            return self._call_module(callee, args, kwargs)
        if isinstance(function, types.MethodType):
            code, owner = (self.wrap(guards.attribute(callee, n)) for n in ("__func__", "__self__"))
            return self.run(_real(code), (owner, *args), kwargs)
        if isinstance(function, functools.partial):
            inner, first = (self.wrap(guards.attribute(callee, name)) for name in ("func", "args"))
            keywords = guards.attribute(callee, "keywords")
            guards.same_answer(keywords, tuple)
            given = {key: self.wrap(guards.item(keywords, key)) for key in function.keywords}
            return inner(*first, *args, **given | kwargs)

        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        symbolic = any(isinstance(leaf, Value) for leaf in leaves)
        if _among(function, (getattr, hasattr)) and isinstance(args[0], _Object):
            return function(*args)
        if function is isinstance:
            return self._is_instance(args[0], _real(args[1]))
        if _among(function, (len, int, float)) and args and isinstance(args[0], Value):
            return self.recorder.record(function, *args)
        if function is str and len(args) == 1 and isinstance(args[0], Value) and args[0].is_dtype:
            return self.recorder.record(str, *args)
        if _among(function, _PURE):
            return function(*args, **kwargs)
        if _is_torchs(function) and not any(isinstance(leaf, _Object) for leaf in leaves):
            if _among(function, _QUERIES) or (symbolic and inspect.isroutine(function)):
                return self.recorder.record(function, *args, **kwargs)
        elif inspect.isfunction(function):
            return self.run(function, args, kwargs)
        raise Unsupported(f"calls {getattr(function, '__name__', type(function).__name__)}")

    def _is_instance(self, value: Any, kind: Any) -> bool:
        if isinstance(value, Value):
            return bool(self.recorder.record(lambda each: isinstance(each, kind), value))
        if isinstance(value, _Object):
            return self.guards.same_kind(_parts(value)[1], kind)
        return isinstance(value, kind)

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a copy of a Python function that sees stand-ins for all that is around it."""
        if not inspect.isfunction(function):
            raise Unsupported(f"calls a {type(function).__name__}")
        if reason := obstacle(function.__code__):
            raise Unsupported(reason)
        guards, code = self.guards, function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def read_global(name: str) -> Any:
            if name == "super" and "__class__" in cells:
                return lambda *given: self._super(*given or (cells["__class__"], args[0]))
            if name not in function.__globals__:
                return self._library_member(getattr(builtins, name))
            if inspect.ismodule(value := function.__globals__[name]) and _is_torchs(value):
                return self._library_member(value)
            home = sys.modules.get(function.__globals__.get("__name__", ""))
            if getattr(home, "__dict__", None) is function.__globals__:
                return self.wrap(guards.attribute(guards.fixed(home), name))
            return self.wrap(guards.item(guards.fixed(function.__globals__), name))

        def enclosed(name: str, cell: types.CellType) -> types.CellType:
            if name == "__class__":
                return cell
            # Dynamo cannot read a cell as an object, so compiled calls run the module's own code.
            guards.require(f"not {guards.constant(torch.compiler.is_dynamo_compiling)}()")
            return types.CellType(self.wrap(guards.attribute(guards.fixed(cell), "cell_contents")))

        def default(value: Any) -> Any:
            return value if isinstance(value, CONSTANTS) else self.wrap(guards.fixed(value))

        copy = types.FunctionType(
            code,
            _Globals(read_global),
            argdefs=tuple(map(default, function.__defaults__ or ())),
            closure=tuple(enclosed(*each) for each in cells.items()),
        )
        copy.__kwdefaults__ = {k: default(v) for k, v in (function.__kwdefaults__ or {}).items()}
        return copy(*args, **kwargs)

    def _super(self, kind: Any, instance: Any) -> _Parent:
        kind = kind.cell_contents if isinstance(kind, types.CellType) else _real(kind)
        source = _parts(instance)[1]
        self.guards.same_type(source)
        order = type(source.value).__mro__

        def read(name: str) -> Any:
            owner = next(each for each in order[order.index(kind) + 1 :] if name in vars(each))
            return lambda *args, **kwargs: self.run_method(source, owner, name, args, kwargs)

        return _Parent(read)

    def run_method(self, module: Source, kind: type, name: str, args: Any, kwargs: Any) -> Any:
        method = self.guards.attribute(self.guards.fixed(kind), name)
        self.guards.same_object(method)
        return self.run(method.value, (_Object(self, module), *args), kwargs)
