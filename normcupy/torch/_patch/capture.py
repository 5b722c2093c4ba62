"""Captures one graph of a module, and says which later calls it may serve."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointError

from normcupy._frameworks.torch.private.capture import STEP_TO_MEMBER
from normcupy.torch._patch import adapters, checkpoints, gaps, kv_cache
from normcupy.torch._patch.frame import Frame, TraceSummary
from normcupy.torch._patch.gaps import Refusal
from normcupy.torch._patch.report import Cause
from normcupy.torch._replay.interface import Interface, NotReplayable, interface_of
from normcupy.torch._replay.pools import Store
from normcupy.torch._replay.replayer import Replayer
from normcupy.torch._rewrite import rewrite
from normcupy.torch._rewrite.graph.calls import name_of, spelling_of
from normcupy.torch._rewrite.graph.tensors import example
from normcupy.torch._rewrite.passes.dropout import key_dropouts
from normcupy.torch._rewrite.passes.higher_order import higher_order_name

_MOST_NODES = 4000  # This is several times as many as a VAE's decoder has.
_PARTS = "Its parts are captured separately, so nothing need be done."
_HIGHER_ORDER = {
    "tag_activation_checkpoint": f"it checkpoints its parts. {_PARTS}",
    "flex_attention": f"it calls flex attention, which is fast only when compiled. {_PARTS}",
}
# torch fixes a symbolic float that it is given for one of these arguments, though the results'
# shapes and layouts do not depend on it. Each is named by its place and by its keyword.
_FLOAT_ARGUMENTS = {
    "bernoulli": (1, "p"),
    "bernoulli_": (1, "p"),
    "dropout": (1, "p"),
    "scaled_dot_product_attention": (None, "scale"),
}
_OPS = (torch, nn.functional)
_NOTHING = itertools.repeat(None)
_code_of = operator.attrgetter("__code__")


class CaptureFailed(Exception):
    """A call cannot run a graph, and none of the module's code has run yet. The message says why,
    and what to do about it."""

    def __init__(self, reason: str, cause: Cause = Cause.THIS_CALL) -> None:
        super().__init__(reason)
        self.cause = cause
        # Calling this lets a later call of the same kind try to compile again.
        self.allow_retry: Callable[[], Any] | None = None


class Outline(NamedTuple):
    """An outline is a trace in which some patched modules are opaque calls."""

    # This is `frame.Observer.substitute`, with the traced module as its first argument.
    substitute: Callable[[nn.Module, Sequence[Any]], Callable[..., Any] | None]
    call: Callable[..., Any]  # The graph calls this for each such module.
    run: Callable[..., Any]  # This is given the graph's replayer and inputs, and runs it.


class Options(NamedTuple):
    """These options apply to all the graphs of one family."""

    # These int attributes are inputs of a graph, and are not compiled in.
    symbolic: frozenset[str] = frozenset()
    drops_guards: bool = False  # Compiling takes longer, and drops guards that are not needed.
    renames_adapters: bool = False
    check: Callable[[TraceSummary], None] | None = None  # This may refuse a finished trace.
    # This edits a graph before it is rewritten. If it gives a function, that is called before each
    # run.
    prepare: Callable[[torch.fx.Graph], Callable[[], None] | None] | None = None
    on_branch: Callable[[Any], bool] | None = None  # See `frame.Observer`.
    store: Store | None = None  # With a store, the graphs are replayed as CUDA graphs.
    outline: Outline | None = None


def _specialize_bools(node: Node) -> None:
    """Replaces each symbolic bool that a torch function is given by its guarded value. torch
    refuses one, as in `is_causal=length > 1`."""

    def settled(argument: Node) -> Any:
        value = example(argument)
        return bool(value) if isinstance(value, torch.SymBool) else argument

    given = [example(each) for each in node.all_input_nodes]
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    takes_tensor = not is_operator and any(isinstance(each, torch.Tensor) for each in given)
    if takes_tensor and any(isinstance(each, torch.SymBool) for each in given):
        node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), settled)


def _hide_symbolic_float(node: Node) -> Callable[[], None] | None:
    """Replaces a symbolic float by its present value while Dynamo runs the node, so that torch does
    not compile that value in. It gives a function that puts the symbol back, or None if it changed
    nothing."""
    place, keyword = _FLOAT_ARGUMENTS.get(name_of(node) or "", (None, ""))
    if place is not None and place < len(node.args):
        given, update = node.args[place], lambda value: node.update_arg(place, value)
    else:
        given, update = node.kwargs.get(keyword), lambda v: node.update_kwarg(keyword, v)
    number = example(given) if isinstance(given, Node) else None
    if not isinstance(number, torch.SymFloat) or (value := number.node.hint) is None:
        return None
    if name_of(node) == "dropout" and not 0 < number < 1:  # it may then return its argument
        return None
    update(value)
    return lambda: update(given)


def _method_of(node: Node) -> str | None:
    """Names the tensor method that this node calls, if any."""
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    name = f"__{spelling_of(node).rstrip('_')}__" if is_operator else spelling_of(node)
    return name if is_operator or node.op == "call_method" else None


def _require_torchs_own(node: Node) -> None:
    """Refuses a function or method of torch's that other code has replaced, since the rewriter
    would take it for the original."""
    method = _method_of(node)
    function = getattr(torch.Tensor, method, None) if method else node.target
    if type(function) is not FunctionType or gaps.package_of(function.__globals__) in gaps.TRUSTED:
        return
    if method or any(each is function for module in _OPS for each in vars(module).values()):
        code = function.__code__
        raise Refusal(
            f"torch's {method or spelling_of(node)} has been replaced ({code.co_filename}:"
            f"{code.co_firstlineno}). To capture it whole, call that function by its own name."
        )


def _tensor_metadata(value: Any) -> Any:
    """Gives a tensor's dtype, device, `requires_grad` and sizes, with symbolic sizes as text.
    Anything else gives None."""
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return None
    sizes = [size if isinstance(size, int) else str(size) for size in value.shape]
    return value.dtype, value.device, value.requires_grad, sizes


class _Code:
    """This is a record of the code that a graph was traced from. Dynamo does not notice every
    function whose code is swapped, as a notebook's autoreload does, nor a class that gets another
    method or constant."""

    def __init__(self, module: nn.Module, summary: TraceSummary, methods: set[str]) -> None:
        self._functions = [
            each
            for each in summary.functions
            if (each.__module__ or "").partition(".")[0] not in gaps.TRUSTED
        ]
        inlined, found = {*map(id, self._functions)}, dict.fromkeys(summary.constants)
        found |= {(torch.Tensor, name): None for name in methods}
        found |= {(type(each), "__call__"): None for each in module.modules() if each is not module}
        for kind in {*map(type, (*module.modules(), *(value for _, value in summary.read)))}:
            for base in kind.__mro__:
                for name, value in vars(base).items():
                    if isinstance(value, classmethod | staticmethod | property):
                        value = value.fget if isinstance(value, property) else value.__func__
                    if id(value) in inlined or (name == "forward" and base is not nn.Module):
                        found |= dict.fromkeys([(kind, name), (base, name)])
        self._classes, self._names = [kind for kind, _ in found], [name for _, name in found]
        self._attributes = [*map(getattr, self._classes, self._names, _NOTHING)]
        self._code = [*map(_code_of, self._functions)]

    def is_unchanged(self) -> bool:
        attributes = [*map(getattr, self._classes, self._names, _NOTHING)]
        return attributes == self._attributes and [*map(_code_of, self._functions)] == self._code


class _Trace:
    """This observer checks one trace, rewrites its graph, and keeps the results."""

    def __init__(self, module: nn.Module, options: Options, views: Sequence[kv_cache.View]) -> None:
        self.watched: tuple[type, ...] = (kv_cache.View,) if views else ()
        if options.renames_adapters:
            self.watched += (*{type(m) for m in module.modules() if adapters.is_lora_layer(m)},)
        self._module, self._options, self._views = module, options, views
        self._restore: Callable[[], None] | None = None
        self._methods: set[str] = set()
        # The module's own code may have to repeat a stage, with the same masks.
        self._may_draw_keys = options.prepare is None and not checkpoints.needs_torchs_masks()
        self.on_branch = options.on_branch
        self.interface: Interface | None = None
        self.why_not_replayed: str | None = None

    def substitute(self, values: Sequence[Any]) -> Callable[..., Any] | None:
        outline = self._options.outline
        return outline.substitute(self._module, values) if outline else None

    def node_added(self, node: Node) -> None:
        if self._restore is not None:
            self._restore()
        # Dynamo unrolls loops, so a scan over a sequence would take minutes at each new length.
        if len(node.graph.nodes) > _MOST_NODES:
            raise Refusal(f"its loops unroll to more than {_MOST_NODES} ops. {_PARTS}")
        if reason := _HIGHER_ORDER.get(higher_order_name(node) or ""):
            raise Refusal(reason)
        if node.op.startswith("call"):
            _require_torchs_own(node)
            _specialize_bools(node)
            if (method := _method_of(node)) and hasattr(torch.Tensor, method):
                self._methods.add(method)
        self._restore = _hide_symbolic_float(node) if node.op.startswith("call") else None

    def used(self, value: Any, package: str, operation: str, detail: Any) -> None:
        if isinstance(value, kv_cache.View):
            kv_cache.check_use(value, operation, detail)
        else:
            adapters.check_use(package, operation, detail)

    def traced(self, summary: TraceSummary) -> None:
        kv_cache.check_trace(self._views, summary)
        if self._options.renames_adapters:
            adapters.check_trace(summary)
        if self._options.check is not None:
            self._options.check(summary)
        self.code = _Code(self._module, summary, self._methods)
        self.has_side_effects = summary.has_side_effects

    def _describe(self, module: GraphModule) -> None:
        outline = self._options.outline
        try:
            self.interface = interface_of(module, outline and outline.call)
        except NotReplayable as reason:
            if outline:
                raise Refusal(f"{reason}.") from None
            self.why_not_replayed = f"{reason}."

    def rewrite(self, module: GraphModule) -> None:
        before = self._options.prepare(module.graph) if self._options.prepare else None
        module.recompile()
        self.inputs = [
            _tensor_metadata(example(n)) for n in module.graph.find_nodes(op="placeholder")
        ]
        if self._options.store is not None:
            self._describe(module)
        self.draws_keys = self._may_draw_keys and key_dropouts(module)
        self.rewritten = found = rewrite(module)
        if before is not None:

            def run(*inputs: Any) -> Any:
                before()
                return found.run(*inputs)

            self.rewritten = found._replace(run=run)
        if found.left and not found.fused and self._options.prepare is None:
            raise Refusal(f"nothing in it fuses ({'; '.join(dict.fromkeys(found.left))}). {_PARTS}")


def _reason_for(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", None)
    first_line = str(inner or error).strip().partition("\n")[0][:200].rstrip(".")
    if inner:
        return (
            f"rewriting its graph raised {type(inner).__name__}: {first_line}. "
            "That is a fault in normcupy, so please report it."
        )
    if not type(error).__module__.startswith("torch.") and not hasattr(error, "real_stack"):
        return (
            f"capturing raised {type(error).__name__} on torch {torch.__version__}: {first_line}. "
            "Upgrade normcupy, or report this."
        )
    stack = [each for each in getattr(error, "real_stack", None) or () if each.line]
    place = f"{stack[-1].filename}:{stack[-1].lineno}, in {stack[-1].name}" if stack else "it"
    return (
        f"Dynamo cannot trace {place} ({first_line or type(error).__name__}). "
        "To capture it whole, change that code so that torch.compile(fullgraph=True) takes it."
    )


def _readable(guard: str) -> str:
    """Rewords a failed guard for the user, with the module's attributes spelled as in its own
    code."""
    condition, *comments = guard.partition("\n")[0].split(" #")
    condition = STEP_TO_MEMBER.sub(r".\1", condition)
    condition = condition.partition(". Guard failed on a parameter")[0]  # and Dynamo's advice
    condition = re.sub(r"\bmodule\.", "self.", condition)
    condition = re.sub(r"___check_type_id\((.*), \d+\), type=", r"type(\1) is ", condition)
    condition = re.sub(r"___check_obj_id\((.*), \d+\).*", r"\1 is the same object", condition)
    place = re.search(r"\S+:\d+(?= in )", " ".join(comments))
    return condition.strip()[:300] + (f", at {place[0]}" if place else "")


class _Inputs(BaseException):
    """This carries a graph's inputs out of the compiled code."""


def _stop_with_inputs(*inputs: Any) -> None:
    raise _Inputs(*inputs)


class Graph:
    """A graph is one compiled form of a module's call. For a call that it `accepts`, `run(forward,
    module, args, kwargs)` does what `forward` would."""

    def __init__(
        self, name: str, call: dict[str, Any], options: Options, views: Sequence[kv_cache.View]
    ) -> None:
        """Traces a call, given as the arguments of `run` by name and in order. None of the module's
        code runs."""
        trace = _Trace(call["module"], options, views)
        symbolic = ",".join(rf".*\.{each}$" for each in sorted(options.symbolic))
        try:
            self._frame = Frame(name, [*call.values()], trace, symbolic, options.drops_guards)
            self._inputs, self._graph = trace.inputs, trace.rewritten.run
            self.run = self.run_op_by_op = self._frame.calling(self._graph)
            self._fetch = self._frame.calling(_stop_with_inputs)
            # If torch has changed how guards are called, this fails now and not in a later call.
            self._frame.guards_hold(call)
        except (kv_cache.CannotImitate, adapters.NamesAreSeen):
            raise
        except Refusal as refusal:
            raise CaptureFailed(str(refusal), Cause.CODE) from None
        except Exception as error:
            raise CaptureFailed(_reason_for(error), Cause.CODE) from None
        self.fused, self.left = tuple(trace.rewritten.fused), tuple(trace.rewritten.left)
        self._code, self.draws_keys = trace.code, trace.draws_keys
        self.has_side_effects, self.why_not_replayed = (
            trace.has_side_effects,
            trace.why_not_replayed,
        )
        self._store = options.store
        self.replayer: Replayer | None = None
        if options.store and trace.interface:
            outline = options.outline
            self.replayer = Replayer(self._graph, trace.interface, options.store, bool(outline))
            self.run = self._frame.calling(
                functools.partial(outline.run, self.replayer) if outline else self.replayer
            )

    def replay_status(self) -> str | None:
        """Says whether the latest call was replayed, or why not. It gives None if none may be, or
        if the call was part of `generate`, which has an entry of its own."""
        if self._store is None or self._store.local.pauses:
            return None
        return self.replayer.status if self.replayer else self.why_not_replayed

    def inputs(self, *arguments: Any) -> tuple[Any, ...]:
        """Gives the inputs that the graph would get in a call that it accepts, and runs nothing."""
        try:
            return self._fetch(*arguments)
        except _Inputs as found:
            return found.args

    def is_alive(self) -> bool:
        return self._frame.is_alive()

    def accepts(self, call: dict[str, Any]) -> bool:
        return self._frame.guards_hold(call) and self._code.is_unchanged()

    def why_rejected(self, call: dict[str, Any]) -> str:
        if not self._code.is_unchanged():
            return "its code has been edited or replaced"
        return f"this check failed: {_readable(self._frame.failed_guard(call))}"

    def run_again(self, *arguments: Any) -> Any:
        """Runs the graph for a checkpoint's second pass, although its guards fail. Hooks or modes
        that came after the first pass are ignored, but the tensors must be like those traced."""

        def checked(*inputs: Any) -> Any:
            symbols: dict[str, int] = {}
            for traced, given in zip(self._inputs, map(_tensor_metadata, inputs), strict=True):
                if traced and given and len(traced[3]) == len(given[3]):
                    pairs = zip(traced[3], given[3], strict=True)
                    sizes = [a if type(a) is int else symbols.setdefault(a, b) for a, b in pairs]
                    traced = (*traced[:3], sizes)
                if traced != given:
                    raise CheckpointError(
                        "A patched module's inputs or weights changed between the two passes of a "
                        f"checkpoint. One tensor's dtype, device, requires_grad and shape were "
                        f"{traced}, and are now {given}. Make that change after the backward pass."
                    )
            return self._graph(*inputs)

        return self._frame.calling(checked)(*arguments)
