"""The graphs that like modules share. A family finds the one for a call, or compiles another."""

import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from normcupy._frameworks.torch.private import has_mode, is_intercepted, saved_tensor_hooks
from normcupy._frameworks.torch.private.capture import all_modules_have_hooks
from normcupy.torch._patch import adapters, checkpoints, frame, hooks, kv_cache
from normcupy.torch._patch.capture import CaptureFailed, Graph, Options
from normcupy.torch._patch.report import Cause, Reporter

_MOST_GRAPHS = 64  # A family may have this many graphs.
_MOST_ALIKE = 12  # This many of them may be for one kind of call.
# This many LoRA adapters get graphs of their own, which cost the host less in each call than
# renaming does.
_FEW_ADAPTERS = 2
_INTERCEPTED = (
    "a tracer, a torch.func transform or a dispatch mode was active, and must see every op. "
    "Calls without one are captured."
)
_OWN_CODE_FIRST = "the checkpoint's first pass ran its own code."
_numbers = itertools.count()


def _traits(value: Any) -> Any:
    """Gives the traits of an argument that are likely to choose a branch of the code."""
    if isinstance(value, torch.Tensor):
        ones = None if value.is_nested else tuple(size == 1 for size in value.shape)
        return type(value), value.dtype, value.device, value.requires_grad, ones
    if type(value) is tuple:
        return tuple(map(_traits, value))
    return value if isinstance(value, bool) else type(value)


class _CallKind(NamedTuple):
    modes: tuple[bool, ...]
    arguments: Hashable


def _kind_of_call(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> _CallKind:
    modes = (
        module.training,
        torch.is_grad_enabled(),
        *map(torch.is_autocast_enabled, ("cpu", "cuda")),
    )
    return _CallKind(modes, (tuple(kwargs), _traits((*args, *kwargs.values()))))


def _suits(graph: Graph, call: dict[str, Any]) -> bool:
    return graph.accepts(call) and not (graph.draws_keys and checkpoints.needs_torchs_masks())


class Member:
    """A member is one module's state in its family. It refers to no module, and so serves shallow
    copies too."""

    def __init__(self, forward: Callable[[], Any], reporter: Reporter, index: int | None) -> None:
        self.forward, self.reporter = forward, reporter  # `forward()` gives the function to trace.
        self.index = index  # This is the index of its entry in a cache.
        self.key = object()  # A checkpoint's notes know the module by this.
        self.called: Collection[str] = ()  # These children are called, and not traced.
        self.latest: Graph | None = None
        # If set, this says why its next call must run its own code.
        self.obstacle: str | None = None


class _Substitutions(NamedTuple):
    """A family makes these substitutions in each call, so that more calls can share a graph."""

    # These name the containers in a cache that get no view.
    without_views: frozenset[Any] = frozenset()
    # These lead to modules with transformers' output hooks, which are hidden while idle.
    collectors: hooks.Paths = frozenset()
    adapters: hooks.Paths = frozenset()  # These lead to the LoRA layers to rename.

    def apply(
        self, member: Member, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], nn.Module, Sequence[kv_cache.View]]:
        """Gives the call that guards see, the module that a graph runs on, and the cache's views,
        which the caller must close."""
        if self.adapters:
            module = hooks.with_changes(module, self.adapters, adapters.rename)
        guarded = module
        if self.collectors:
            guarded = hooks.with_changes(module, self.collectors, hooks.drop_idle)
        views: Sequence[kv_cache.View] = ()
        if member.index is not None:
            try:
                args, kwargs, views = kv_cache.open_views(
                    args, kwargs, member.index, self.without_views
                )
            except kv_cache.Unsuitable as reason:
                raise CaptureFailed(str(reason)) from None
        call = {"forward": member.forward(), "module": guarded, "args": args, "kwargs": kwargs}
        return call, module, views


class Family:
    def __init__(self, name: str, options: Options) -> None:
        self._options, self._name = options, f"{name}_{next(_numbers)}_"
        # Other threads may be reading these two, so they are replaced and never changed.
        self._graphs: dict[Graph, _CallKind] = {}  # The oldest comes first.
        self._substitutions = _Substitutions()
        self._failures: dict[_CallKind, tuple[str, Cause]] = {}
        # These are the sets of active LoRA adapters seen so far. It is None once a trace has shown
        # that they must keep their names.
        self._adapters: set[frozenset[str]] | None = set()
        weakref.finalize(self, frame.forget_sizes, self._name).atexit = False

    def run(
        self,
        member: Member,
        owner: nn.Module,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> tuple[Graph, Any]:
        """Runs a call, and gives the graph that ran and its result. `module` is `owner`, or a copy
        of it."""
        try:
            saving = saved_tensor_hooks()
            notes = saving and checkpoints.current_pass(saving[0])
        # Both passes fail here, and so run the same code.
        except (AttributeError, TypeError, ValueError) as error:
            reason = f"this torch's checkpoints cannot be followed ({error}). Upgrade normcupy."
            raise CaptureFailed(reason) from None
        if notes:
            if isinstance(notes, checkpoints.LaterPass):
                return self._run_again(notes.next_call(member.key), member, module, args, kwargs)
            notes.note_call(member.key)
        if member.obstacle:
            raise CaptureFailed(member.obstacle)
        if has_mode():
            raise CaptureFailed(_INTERCEPTED)
        if all_modules_have_hooks():
            raise CaptureFailed(
                "every module has hooks, from register_module_forward_hook or its like. "
                "Remove them to capture it.",
                Cause.HOOKS,
            )
        while True:
            substitutions = self._substitutions
            call, given, views = substitutions.apply(member, module, args, kwargs)
            try:
                if graph := self._find(member, call) or self._compile(
                    member, call, views, substitutions
                ):
                    if notes and isinstance(notes, checkpoints.FirstPass):
                        notes.note_graph(member.key, owner, (graph, substitutions))
                    member.latest = graph
                    return graph, graph.run(call["forward"], given, call["args"], call["kwargs"])
            finally:
                for view in views:
                    view.close()

    # The next three serve a member with no index, whose calls are part of a larger CUDA graph.

    def graph_for(self, member: Member, module: nn.Module, args: Any, kwargs: Any) -> Graph:
        """Finds or compiles the graph for a call, and runs nothing."""
        while True:
            substitutions = self._substitutions
            call, _, _ = substitutions.apply(member, module, args, kwargs)
            if graph := self._find(member, call) or self._compile(member, call, (), substitutions):
                return graph

    def inputs_of(
        self, graph: Graph, member: Member, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        """Gives the graph's inputs for a call, or None if it does not accept that call."""
        call, given, _ = self._substitutions.apply(member, module, args, kwargs)
        return graph.inputs(call["forward"], given, args, kwargs) if graph.accepts(call) else None

    def run_unchecked(
        self, graph: Graph, member: Member, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        """Runs a graph op by op, for a call like one that it has just accepted."""
        call, given, _ = self._substitutions.apply(member, module, args, kwargs)
        return graph.run_op_by_op(call["forward"], given, args, kwargs)

    def _run_again(
        self, how: Any, member: Member, module: nn.Module, args: Sequence[Any], kwargs: Any
    ) -> tuple[Graph, Any]:
        if how is None:
            raise CaptureFailed(_OWN_CODE_FIRST, Cause.FIRST_PASS)
        graph, substitutions = how
        call, given, views = substitutions.apply(member, module, args, kwargs)
        try:
            run = graph.run_op_by_op if graph.accepts(call) else graph.run_again
            return graph, run(call["forward"], given, call["args"], call["kwargs"])
        finally:
            for view in views:
                view.close()

    def _find(self, member: Member, call: dict[str, Any]) -> Graph | None:
        # With gradients the order is fixed, so that a call that another library's checkpoint
        # repeats finds the same graph.
        latest = None if torch.is_grad_enabled() else member.latest
        if latest is not None and _suits(latest, call):
            return latest
        for graph in self._graphs:
            if graph is not latest and _suits(graph, call):
                return graph
        return None

    def _compile(
        self,
        member: Member,
        call: dict[str, Any],
        views: Sequence[Any],
        substitutions: _Substitutions,
    ) -> Graph | None:
        """Compiles a graph for the call. It gives None if the family's state has changed, and the
        caller must then make its substitutions anew."""
        if is_intercepted():
            raise CaptureFailed(_INTERCEPTED)
        module = call["module"]
        kind = _kind_of_call(module, call["args"], call["kwargs"])
        failure = self._failures.get(kind)
        if failure and failure[1] is not Cause.LIMIT:
            raise CaptureFailed(*failure)
        if reason := hooks.why_untraceable(module, member.called):
            if not (
                found := hooks.paths_to(module, hooks.has_collector) - substitutions.collectors
            ):
                raise CaptureFailed(reason, Cause.HOOKS)
            self._substitutions = substitutions._replace(
                collectors=substitutions.collectors | found
            )
            return None
        if failure and all(graph.is_alive() for graph in self._graphs):
            raise CaptureFailed(*failure)
        with frame.compiling:
            # Another thread may have been at work while this one waited.
            if substitutions is not self._substitutions or failure is not self._failures.get(kind):
                return None
            self._failures.pop(kind, None)
            if graph := self._find(member, call):
                return graph
            if self._adapters is not None and not member.called:
                self._adapters |= {adapters.active_names(module)} - {frozenset()}
                layers = hooks.paths_to(module, adapters.is_lora_layer)
                if len(self._adapters) > _FEW_ADAPTERS and layers - substitutions.adapters:
                    self._substitutions = substitutions._replace(
                        adapters=substitutions.adapters | layers
                    )
                    return None
            try:
                graph = self._add_graph(member, call, views, kind)
            except kv_cache.CannotImitate as refusal:
                refused = substitutions.without_views | {refusal.args[0]}
                self._substitutions = substitutions._replace(without_views=refused)
            except adapters.NamesAreSeen:
                self._adapters, self._substitutions = (
                    None,
                    substitutions._replace(adapters=frozenset()),
                )
            except CaptureFailed as error:
                self._failures[kind] = str(error), error.cause
                error.allow_retry = lambda: self._failures.pop(kind, None)
                raise
            return graph

    def _add_graph(
        self, member: Member, call: dict[str, Any], views: Sequence[Any], kind: _CallKind
    ) -> Graph:
        self._graphs = {graph: each for graph, each in self._graphs.items() if graph.is_alive()}
        alike = [graph for graph, each in self._graphs.items() if each == kind]
        same_modes = [graph for graph, each in self._graphs.items() if each.modes == kind.modes]
        nearest = [None, *self._graphs, *same_modes, *alike][-1]
        cause = nearest.why_rejected(call) if nearest else None
        if len(self._graphs) >= _MOST_GRAPHS or len(alike) >= _MOST_ALIKE:
            raise CaptureFailed(
                "what its code depends on keeps changing, and it has its full share of graphs. "
                f"Last, {cause}. To capture it, keep that the same, or make it a tensor.",
                Cause.LIMIT,
            )
        # Each rank gets a name of its own. Under one name, a new rank would make Dynamo treat every
        # size as symbolic, even the rows' width.
        given = (*call["args"], *call["kwargs"].values())
        rank = next((each.ndim for each in given if isinstance(each, torch.Tensor)), 0)
        options = self._options._replace(renames_adapters=bool(self._substitutions.adapters))
        with member.reporter.compiling(cause):
            graph = Graph(f"{self._name}{rank}d", call, options, views)
        self._graphs = {**self._graphs, graph: kind}
        return graph
