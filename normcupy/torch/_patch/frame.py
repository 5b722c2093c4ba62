"""Has Dynamo compile one call, and then runs the result without Dynamo.

Dynamo compiles a fresh copy of one small function for each graph. We take the guards and the new
code from its cache and call both ourselves. So its recompile limit never applies, our settings hold
only while it traces, and a call skips `torch.compile`'s wrappers, which cost as much as a small
kernel's launch.
"""

import contextlib
import functools
import random
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule, Node

from normcupy._frameworks.torch.private import capture as private
from normcupy._frameworks.torch.private.capture import cache_entries, comptime
from normcupy.torch._patch import gaps, subclass
from normcupy.torch._patch.gaps import Refusal, value_of

_SETTINGS = {
    # By default Dynamo trusts that hooks, a parameter's dtype and strides, the ties between
    # parameters and a function's defaults stay as they were.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_fsdp_guards": False,
    "rewrite_assert_with_torch_assert": False,  # The rewritten one raises another error.
    "optimize_ddp": False,  # Autograd sees each op, so DDP needs no split to overlap transfers.
    "record_runtime_overhead": False,
    "suppress_errors": False,
}
_BRANCH = re.compile(r"POP_JUMP.*_IF_(TRUE|FALSE)")
_OWN_GLOBALS = ("is_dynamo_compiling", "comptime", "_begin", "_end", "_start")
_INLINED = (
    private.UserFunctionVariable,
    private.NestedUserFunctionVariable,
    private.UnspecializedNNModuleVariable,
)
compiling = threading.RLock()  # Threads share Dynamo's settings, so they compile in turn.


class _Compiled(BaseException):
    """This ends the call that compiled a graph, before any of the traced code has run."""


class TraceSummary(NamedTuple):
    """A summary holds what a trace found, apart from its graph."""

    functions: list[types.FunctionType]  # These are all the functions that were traced.
    constants: list[tuple[type, str]]  # The code may have read these class attributes as constants.
    # The code looked into these objects. Each comes with the expression that reaches it.
    read: list[tuple[str, Any]]
    changed: list[Any]  # The code changes these objects, which existed before.
    has_side_effects: bool  # It does more to them than set attributes and put them back.
    kept: list[Any]  # The code returns or stores these objects.


class Observer(Protocol):
    """An observer follows a trace. Any of its methods may end it with a Refusal."""

    watched: tuple[type, ...]
    # Where the code branches on a tensor, a call of this on the tensor is traced instead.
    on_branch: Callable[[Any], bool] | None

    def substitute(self, values: Sequence[Any]) -> Callable[..., Any] | None:
        """Is called with a patched module and the arguments of its `forward`. It may give a
        function to trace in place of that."""

    def node_added(self, node: Node) -> None:
        """Is called with each new node, before Dynamo runs it on fake tensors."""

    def used(self, value: Any, package: str, operation: str, detail: Any) -> None:
        """Is called when code of that package uses an instance of a watched class. `operation`
        names the bytecode instruction. `detail` is its argument, or the function of a call, or the
        operand's place in a STORE_SUBSCR."""

    def traced(self, summary: TraceSummary) -> None: ...

    def rewrite(self, module: GraphModule) -> None: ...


_observers: list[Observer] = []  # The last is that of the trace in progress.
# These are its fake inputs. We clear them, since they are in a cycle that Python cannot collect.
_fakes: list[list[Any]] = []


def _watch(frame: Any, observer: Observer) -> None:
    """Hooks the translator of one traced function. The observer hears of each use of a watched
    object, except as an argument of a function that is traced in turn. `gaps` sees the instructions
    that need more guards."""
    package = gaps.package_of(frame.f_globals)
    looks = gaps.looks_for_attributes(frame)
    is_patched_forward = frame.f_globals is vars(subclass)
    taken: list[Any] = [None, 0]  # This holds an instruction, and how many operands it has popped.

    def pop() -> Any:
        variable, instruction = frame.stack.pop(), frame.current_instruction
        taken[:] = instruction, (taken[1] + 1 if taken[0] is instruction else 1)
        if isinstance(value := value_of(variable), observer.watched):
            name = instruction.opname
            if name == "BINARY_OP" and instruction.arg == 26:  # Python 3.14 spells a subscript so.
                name = "BINARY_SUBSCR"
            # A method's look-up pops what it found too, and `call_function` sees every call.
            if not name.startswith("CALL") and not (name.startswith("LOAD") and taken[1] > 1):
                detail = taken[1] if name == "STORE_SUBSCR" else instruction.argval
                observer.used(value, package, name, detail)
        if looks and taken[1] == 1 and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            gaps.guard_missing_attribute(frame, variable, instruction.argval)
        branches = observer.on_branch and _BRANCH.fullmatch(instruction.opname)
        if branches and isinstance(variable.realize(), private.TensorVariable):
            frame.call_function(
                private.VariableTracker.build(frame, observer.on_branch), [variable], {}
            )
            return frame.stack.pop()
        return variable

    def popn(count: int) -> list[Any]:
        operands = [frame.pop() for _ in range(count)][::-1]
        if frame.current_instruction.opname == "IS_OP":
            gaps.guard_distinct(*operands[::-1])
        elif frame.current_instruction.opname == "BINARY_SUBSCR":
            gaps.guard_missing_key(frame, *operands)
        return operands

    def call_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for value in map(value_of, (*args, *kwargs.values()) if observer.watched else ()):
            if isinstance(value, observer.watched) and not isinstance(function.realize(), _INLINED):
                observer.used(value, package, "CALL", getattr(function, "fn", None))
        given = [*map(value_of, (*args, *kwargs.values()))] if is_patched_forward else ()
        if given and (other := observer.substitute(given)):
            function = private.VariableTracker.build(frame, other)
        gaps.call(frame, function, args, kwargs)

    frame.popn, frame.call_function = popn, call_function
    if observer.watched or observer.on_branch or looks:
        frame.pop = pop


def _begin(context: Any) -> None:
    observer, output, graph = _observers[-1], private.translator_of(context).output, context.graph()

    def create_node(*args: Any, **kwargs: Any) -> Node:
        observer.node_added(node := type(graph).create_node(graph, *args, **kwargs))
        if node.op.startswith("call"):
            gaps.require_no_handler(output.current_tx, node)
        return node

    def push_tx(frame: Any) -> None:
        type(output).push_tx(output, frame)
        if isinstance(inlined := getattr(frame, "funcvar", None), private.UserFunctionVariable):
            output.normcupy_inlined.append(inlined.fn)
        _watch(frame, observer)

    _fakes.append(output.tracked_fakes)
    graph.create_node, output.push_tx, output.normcupy_inlined = create_node, push_tx, []


def _is_restored(effects: Any, variable: Any, value: Any) -> bool:
    """Whether a changed object is a plain one, whose attributes all end as they began."""
    if type(variable) is not private.UserDefinedObjectVariable:
        return False
    missing = object()
    return all(
        new.realize().is_python_constant()
        and new.as_python_constant() is getattr(value, name, missing)
        for name, new in effects.store_attr_mutations.get(variable, {}).items()
    )


def _end(context: Any) -> None:
    frame = private.translator_of(context)
    output, effects = frame.output, frame.output.side_effects
    gaps.guard_descriptors(output)
    gaps.guard_constants(output)
    kept: list[Any] = []
    stored = [*effects.store_attr_mutations.values(), *private.modified_variables(effects)]
    private.VariableTracker.visit(kept.append, (frame.symbolic_locals["result"], stored))
    objects = {id(each): each for each in effects.keepalive}
    existing = [(v, objects.get(key)) for key, v in effects.id_to_variable.items() if v.source]
    changed = [value for variable, value in existing if effects.is_modified(variable)]
    for variable, value in existing:
        if isinstance(variable, private.UserDefinedObjectVariable):
            gaps.guard_bound_methods(variable.source, value, output.normcupy_inlined)
    gaps.guard_writes(changed, existing)
    _observers[-1].traced(
        TraceSummary(
            [*dict.fromkeys(output.normcupy_inlined)],
            gaps.class_constants(output),
            [(variable.source.name, value) for variable, value in existing],
            changed,
            not all(
                _is_restored(effects, *pair) for pair in existing if effects.is_modified(pair[0])
            ),
            [value_of(each) for each in kept if not any(each is own for own in stored)],
        )
    )


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _start() -> None:
    """Puts one node in every graph. For an empty graph, Dynamo would call no backend and would run
    the code at once."""


def _entry(forward: Any, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        raise Refusal("Dynamo is switched off. Unset TORCHDYNAMO_DISABLE, or reset its stance.")
    comptime(_begin)
    _start()
    result = forward(module, *args, **kwargs)
    comptime(_end)
    return result


def _stop(*inputs: Any) -> None:
    raise _Compiled


def _backend(module: GraphModule, inputs: Any) -> Callable[..., Any]:
    """Hands a graph to the current observer. All traces share this backend, since Dynamo keeps each
    backend for ever."""
    vars(module.graph).pop("create_node", None)
    for node in module.graph.find_nodes(op="call_function", target=_start):
        module.graph.erase_node(node)
    _observers[-1].rewrite(module)
    return _stop


def _is_needed(guard: Any) -> bool:
    """Whether to keep a guard. torch's own modules and Python's builtins are taken to stay as they
    are, and `capture` checks the children's forwards at less cost."""
    # Some guards on empty tables of hooks are not needed. A hook that takes keywords is in the
    # plain table too, and backward hooks do nothing without gradients.
    idle = [*private.KEYWORD_HOOKS]
    if not torch.is_grad_enabled():
        idle += private.BACKWARD_HOOKS
    if guard.name.endswith((*idle,)) and guard.has_value and not guard.value:
        return False
    if not guard.is_global or not guard.has_value:
        return not private.CHILDS_FORWARD.fullmatch(guard.name)
    if isinstance(guard.value, types.ModuleType):
        return guard.value.__name__.partition(".")[0] != "torch"
    return not guard.name.startswith(("G['__builtins", *(f"G['{n}']" for n in _OWN_GLOBALS)))


@contextlib.contextmanager
def _isolated_from_other_threads() -> Iterator[None]:
    """Keeps a trace from disturbing other threads. Dynamo would rewind the process's random
    generators afterwards, though it draws nothing from them. It would also make `is_compiling()`
    true in every thread."""
    thread = threading.get_ident()

    def elsewhere(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                return contextlib.nullcontext()
            return function(*args, **kwargs)

        return functools.wraps(function)(call)

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (torch.random, "set_rng_state"),
            (torch.cuda, "set_rng_state"),
            (random, "setstate"),
            (torch.compiler, private.COMPILE_SESSION),
        ):
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, elsewhere(getattr(owner, name))))
        yield


def _release(code: types.CodeType, guards: Any) -> None:
    """Frees a frame's code and guards. Dynamo's cache is in a cycle that Python cannot collect, and
    each object that a guard knows by its address holds on to all the guards."""
    private.reset_code(code)
    for finalizer in [*weakref.finalize._registry]:  # type: ignore[attr-defined]
        _, callback, *_ = finalizer.peek() or (None, None)
        if isinstance(callback, functools.partial):
            owner = getattr(callback.func, "__self__", None)
            if (
                isinstance(owner, private.CheckFunctionManager)
                and vars(owner).get("guard_manager") is guards
            ):
                finalizer.detach()


class Frame:
    """A frame is a compiled call of `forward(module, *args, **kwargs)`."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Any],
        observer: Observer,
        symbolic: str,
        drops_guards: bool,
    ) -> None:
        """Compiles a call. The caller must hold `compiling`.

        Dynamo makes a size symbolic once it has seen two values of it under one `name`. It makes an
        int symbolic at once if the pattern `symbolic` matches the expression that reads it.
        """
        # Dynamo stores what it compiles in the function's globals.
        names = ("__name__", "__builtins__", "Refusal", *_OWN_GLOBALS)
        code = _entry.__code__.replace(co_name=name)
        entry = types.FunctionType(code, {each: globals()[each] for each in names})
        sources = ",".join(filter(None, (torch.compiler.config.dynamic_sources, symbolic)))
        keep = (lambda guards: [*map(_is_needed, guards)]) if drops_guards else None
        private.signature_cache.clear()  # A function's code may have been replaced.
        _observers.append(observer)
        try:
            with (
                private.config.patch(_SETTINGS),
                torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
                _isolated_from_other_threads(),
                contextlib.suppress(_Compiled),
            ):
                optimize = private.optimize(_backend, nopython=True, guard_filter_fn=keep)
                optimize(entry)(*arguments)
        finally:
            _observers.pop()
            while _fakes:
                _fakes.pop().clear()
        (cached,) = cache_entries(code)
        self._entry, self._code, self._globals = code, cached.code, entry.__globals__
        self._guards: Any = cached.guard_manager
        # The globals die with this frame. Dynamo's own tidying of them fails as Python exits.
        private.CleanupManager.instance.get(cached.code, []).clear()
        self._torch_function = private.torch_function_state()
        self._check: Callable[[dict[str, Any]], bool] = self._guards.root.check
        weakref.finalize(self, _release, code, self._guards).atexit = False

    def is_alive(self) -> bool:
        """Whether Dynamo still holds the frame. `torch.compiler.reset` drops it."""
        return bool(cache_entries(self._entry))

    def guards_hold(self, arguments: dict[str, Any]) -> bool:
        """Whether the frame may run this call. It may not once an object that its guards know by
        address has died, which Dynamo marks by replacing them."""
        entries = cache_entries(self._entry)
        if not entries or entries[0].guard_manager is not self._guards:
            return False
        try:
            return self._check(arguments)
        except RuntimeError:
            # A nested tensor makes a guard raise, which leaves __torch_function__ switched off.
            # An earlier guard has checked that its state was the one that we traced with.
            private.set_torch_function_state(self._torch_function)
            return False

    def calling(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """Gives the compiled code as a function that checks no guards. It fetches the graph's
        inputs, calls `graph`, and then makes the changes that the traced code would have made."""
        (name,) = (each for each in self._code.co_names if each.startswith("__compiled_fn"))
        return types.FunctionType(self._code, {**self._globals, name: graph})

    def failed_guard(self, arguments: dict[str, Any]) -> str:
        state = private.torch_function_state()
        try:
            reason = private.get_guard_fail_reason_helper(self._guards, arguments, None, None)
        except Exception as error:  # Dynamo evaluates guards to explain them, which may raise.
            reason = str(error)
        private.set_torch_function_state(state)
        return reason.removeprefix("None: ")


def forget_sizes(prefix: str) -> None:
    """Drops what Dynamo remembers of the frames whose names start so."""
    known = private.get_code_state()
    for key in [each for each in [*known] if each.name.startswith(prefix)]:
        known.pop(key, None)
