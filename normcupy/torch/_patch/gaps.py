"""Closes the gaps where Dynamo's graph would differ from the code. Each gets a guard, or ends the
trace."""

import functools
import operator
import os
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import Node

from normcupy._frameworks.torch.private.capture import (
    MODULES_DICT,
    AttrSource,
    ConstantVariable,
    ConstDictVariable,
    GuardBuilder,
    LazyVariableTracker,
    ListVariable,
    RandomVariable,
    UserDefinedObjectVariable,
    VariableTracker,
    install_guard,
    tracing_state_functions,
)
from normcupy.torch._rewrite.graph.effects import custom_schemas

# The code of these packages is taken to stay as it is, and needs none of these guards.
TRUSTED = ("torch", "normcupy", "collections")
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_DESCRIPTOR_KINDS = ("MethodDescriptor", "WrapperDescriptor", "GetSetDescriptor")
_OBJECTS = (UserDefinedObjectVariable, ListVariable, ConstDictVariable)
# If one of torch's own ops raises one of these at all, it does so on fake tensors too.
_RAISED_IN_A_TRACE = frozenset((
    "AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError",
    "StopIteration", "TypeError", "ValueError",
))  # fmt: skip
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# These functions of transformers' only pass on their caller's question.
_PASS_QUESTION_ON = ("is_torchdynamo_compiling", "is_tracing")


class Refusal(BaseException):
    """A refusal ends a trace. It is no Exception, so that Dynamo does not take it for an error of
    the traced code."""


def value_of(variable: Any) -> Any:
    """Gives the object that a variable of Dynamo's stands for, and adds no guard."""
    if isinstance(variable, LazyVariableTracker):
        if not variable.is_realized():
            return variable.peek_value()
        variable = variable.unwrap()
    return getattr(variable, "__dict__", {}).get("value")


def package_of(names: dict[str, Any]) -> str:
    """Names the package of the code that has these globals."""
    return names.get("__name__", "").partition(".")[0]


def _place(frame: Any) -> str:
    return f"{frame.f_code.co_filename}:{frame.lineno}"


def _require(source: Any, condition: str) -> None:
    """Adds a guard that is written in Python."""

    def check(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root([condition], [condition])

    install_guard(source.make_guard(check))


def looks_for_attributes(frame: Any) -> bool:
    """Whether this code could carry on after finding that an attribute is missing."""
    could = frame.f_code.co_exceptiontable or "__dict__" in frame.f_code.co_names
    return bool(could) and package_of(frame.f_globals) not in TRUSTED


def guard_missing_attribute(frame: Any, variable: Any, name: str) -> None:
    """Guards that a missing attribute stays missing. Dynamo does not if the code catches the
    AttributeError, or looks for the key in a module's `__dict__`."""
    owner, source = value_of(variable), variable.source
    if owner is None or source is None:
        return
    if name == "__dict__" and isinstance(owner, nn.Module):
        for key in {each for each in frame.f_code.co_consts if type(each) is str} - {*vars(owner)}:
            is_absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=key)
            install_guard(source.make_guard(is_absent))
    elif not (hasattr(type(owner), name) or hasattr(owner, name)):
        _require(source, f"not hasattr({source.name}, {name!r})")


def _guard_built_in(frame: Any, function: Any, args: Sequence[Any]) -> None:
    if function is vars and args:
        guard_missing_attribute(frame, args[0], "__dict__")
    elif function in (operator.is_, operator.is_not):
        guard_distinct(*args)
    elif function in (getattr, hasattr) and type(module := value_of(args[0])) is types.ModuleType:
        name = value_of(args[1].realize())
        if type(name) is str and package_of(vars(module)) not in TRUSTED:
            guard_missing_attribute(frame, args[0], name)


def _getenv(key: str, default: Any = None) -> Any:
    """Stands in for `os.getenv`, since Dynamo has no guard on the globals that the standard
    library's functions read."""
    return os.environ.get(key, default)


def _may_know_of_trace(frame: Any) -> bool:
    """Whether the code that asks `is_compiling()` may be told yes. torch, the code that all of
    transformers' models share, and its `kernels` package then compute the same values in a way that
    Dynamo can trace. Any other code is told no, as it is when it runs eagerly."""
    while package_of(frame.f_globals) == "transformers":
        if frame.f_code.co_name not in _PASS_QUESTION_ON:
            return not frame.f_globals["__name__"].startswith("transformers.models.")
        frame = frame.parent
    return package_of(frame.f_globals) in (*TRUSTED, "kernels")


def call(frame: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Traces a call, or refuses one that a graph would make differently. A graph would draw other
    random numbers from Python and NumPy, and would run a cached function anew each time."""
    known = vars(function.realize())
    generator = getattr(value_of(function), "__self__", None) or known.get("obj")
    if isinstance(generator, LazyVariableTracker) and generator.is_realized():
        generator = generator.unwrap()
    if issubclass(type(generator), random.Random | np.random.RandomState | RandomVariable):
        raise Refusal(
            f"it draws from Python's or NumPy's generators, at {_place(frame)}. "
            "To capture it whole, draw with torch."
        )
    asks = any(known.get("value") is each for each, yes in tracing_state_functions().items() if yes)
    if asks and not _may_know_of_trace(frame):
        return frame.push(ConstantVariable.create(False))
    if known.get("fn") is os.getenv:
        function = VariableTracker.build(frame, _getenv)
    if type(function.realize()).__name__.endswith("BuiltinVariable"):
        _guard_built_in(frame, function.as_python_constant(), args)
    nodes = len(frame.output.graph.nodes)
    type(frame).call_function(frame, function, args, kwargs)
    if hasattr(known.get("wrapper_obj"), "cache_clear"):
        result = frame.stack[-1].realize()
        is_new = isinstance(result, _OBJECTS) and not result.source
        if is_new or len(frame.output.graph.nodes) > nodes:
            raise Refusal(
                f"it takes a tensor or an object from a function's cache, at {_place(frame)}. "
                "To capture it whole, keep that in a buffer or an attribute."
            )


def _never_raised_by(node: Node) -> frozenset[str]:
    """Names the errors that this node cannot raise in a run, once it has been traced."""
    if node.op == "call_function":
        home = (getattr(node.target, "__module__", None) or "").partition(".")[0]
        is_custom = bool(custom_schemas(node.target))
        if is_custom or home not in ("torch", "_operator", "builtins", "math"):
            return frozenset()
    # Fake tensors have every op, but a device may lack one for some dtype. transformers' static
    # cache has a handler for that around this op, which the CPU and CUDA have for all floats.
    if node.target == "index_copy_":
        tensor = node.all_input_nodes[0].meta["example_value"]
        if tensor.device.type in ("cpu", "cuda") and tensor.dtype in _FLOATS:
            return _RAISED_IN_A_TRACE | {"NotImplementedError"}
    return _RAISED_IN_A_TRACE


def _catches(frame: Any, handler: Any, node: Node) -> bool:
    """Whether these `except` clauses may catch an op's error. A `with` or `finally` has none."""
    place, names = frame.indexof[handler] + 1, set[Any]()
    while True:
        instruction = frame.instructions[place]
        place += 1
        if instruction.opname == "CHECK_EXC_MATCH":
            if not names <= _never_raised_by(node):
                return True
            place = frame.indexof[frame.instructions[place].target]  # Go to the next clause.
        elif instruction.opname.startswith("LOAD_"):
            names.add(instruction.argval)
        elif instruction.opname not in ("BUILD_TUPLE", "NOP"):
            return instruction.opname == "POP_TOP"  # A bare `except` starts so.


def require_no_handler(frame: Any, node: Node) -> None:
    """Refuses an op whose errors the code catches, since a graph has no `except` clauses."""
    while frame is not None:
        entry = frame.current_instruction.exn_tab_entry
        while entry and package_of(frame.f_globals) not in TRUSTED:
            if entry.target.opname == "PUSH_EXC_INFO" and _catches(frame, entry.target, node):
                raise Refusal(
                    f"it catches the errors of a torch op, at {_place(frame)}. "
                    "To capture it whole, move that `try` to its caller."
                )
            entry = entry.target.exn_tab_entry
        frame = getattr(frame, "parent", None)


def _leaves(value: Any) -> Iterator[Any]:
    for each in value:
        yield from _leaves(each) if type(each) is tuple else (each,)


def _is_torchs_setting(builder: Any, source: Any) -> bool:
    """Whether a value is a setting of one of torch's own modules, such as a convolution's stride.
    Those are not worth the time of a second guard."""
    while source := getattr(source, "base", None):
        if isinstance(owner := builder.get(source), nn.Module):
            return type(owner).__module__.startswith("torch.nn.")
    return False


def _guard_repr(builder: Any, guard: Any) -> None:
    value = builder.get(guard)
    leaves = [*_leaves(value)] if type(value) in (tuple, list) else []
    if any(type(each) in (list, set) for each in leaves):
        raise Refusal(
            f"it reads a list or a set within a tuple ({guard.name}), which Dynamo takes for a "
            "constant. To capture it whole, make both tuples, or both lists."
        )
    is_zero = isinstance(value, float) and value == 0
    has_numbers = any(type(each) in (bool, int, float) for each in leaves)
    if (is_zero or has_numbers) and not _is_torchs_setting(builder, guard.originating_source):
        condition = [f"repr({guard.name}) == {repr(value)!r}"]
        builder.add_python_lambda_leaf_guard_to_root(condition, condition)


def guard_constants(output: Any) -> None:
    """Guards the exact form of constants. Dynamo compares them with `==`, so -0.0 passes for 0.0,
    and (1.0,) for (1,)."""
    for guard in [*output.guards]:
        if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH"):
            install_guard(guard.originating_source.make_guard(_guard_repr))


def guard_missing_key(frame: Any, table: Any, key: Any) -> None:
    """Guards that a missing key stays missing. torch 2.11 does not if the code catches the
    KeyError, as `os.environ` does."""
    table, key = table.realize(), key.realize()
    is_known = isinstance(table, ConstDictVariable) and isinstance(key, ConstantVariable)
    if is_known and table.source and key not in table:
        table.call_method(frame, "__contains__", [key], {})


def guard_descriptors(output: Any) -> None:
    """Guards which method of a built-in class the code found, such as `Tensor.relu`. Dynamo does
    not."""
    for source, variable in output.variable_tracker_cache.items():
        is_descriptor = type(variable).__name__.removesuffix("Variable").endswith(_DESCRIPTOR_KINDS)
        if (
            is_descriptor or type(value_of(variable)) in _DESCRIPTORS
        ) and "type(" not in source.name:
            install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def guard_bound_methods(source: Any, owner: Any, inlined: Sequence[Any]) -> None:
    """Guards which method an attribute holds, as in `self.act = self.swish`. torch 2.11 does
    not."""
    for name, value in getattr(owner, "__dict__", {}).items():
        if type(value) is types.MethodType and any(value.__func__ is each for each in inlined):
            function = AttrSource(AttrSource(source, name), "__func__")
            install_guard(function.make_guard(GuardBuilder.CLOSURE_MATCH))


def guard_distinct(first: Any, second: Any) -> None:
    """Guards that two distinct objects stay distinct. Dynamo does so only for tensors."""
    if not (first.source and second.source and isinstance(first := first.realize(), _OBJECTS)):
        return
    if first is (second := second.realize()) or type(first) is not type(second):
        return
    if value_of(first) is not None and value_of(first) is value_of(second):
        return
    pair: Any = first, second
    _require(first.source, " is not ".join(each.source.name for each in pair))


def guard_writes(changed: Sequence[Any], existing: Sequence[tuple[Any, Any]]) -> None:
    """Guards that each object that the code changes stays distinct from the others that it reads,
    or a write would reach them too. A module is taken not to share its own dicts."""
    written = {*map(id, changed)}
    objects: list[tuple[Any, Any]] = [
        (variable, value)
        for variable, value in existing
        if not (isinstance(value, dict) and MODULES_DICT.search(variable.source.name))
        and isinstance(variable, _OBJECTS)
    ]
    for variable, value in objects:
        for other, its in objects if id(value) in written else ():
            if type(its) is type(value) and its is not value:
                guard_distinct(variable, other)


def class_constants(output: Any) -> list[tuple[type, str]]:
    """Lists the constants that the code may have read from classes, which torch 2.11 does not
    guard."""
    codes = output.tracing_context.traced_code
    names = {n for code in codes for n in (*code.co_names, *code.co_consts) if type(n) is str}
    values = map(value_of, output.variable_tracker_cache.values())
    return [
        (kind, name)
        for kind in {each for each in values if isinstance(each, type)}
        for base in kind.__mro__
        for name in names & vars(base).keys()
        if name[:2] != "__" and ConstantVariable.is_literal(vars(base)[name])
    ]
