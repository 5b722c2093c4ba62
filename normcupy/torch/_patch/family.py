"""The graphs that like modules share: which one a call runs, and when another is compiled."""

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

_MOST_GRAPHS = 64  # of a family
_MOST_ALIKE = 12  # of those, for one kind of call
_FEW_ADAPTERS = 2  # that get graphs of their own, which cost the host less in each call
_INTERCEPTED = (
    "a tracer, a torch.func transform or a dispatch mode was active, and must see every op. "
    "Calls without one are captured."
)
_numbers = itertools.count()


def _outline(value: Any) -> Any:
    """What of an argument is likely to choose a way through the code."""
    if isinstance(value, torch.Tensor):
        ones = None if value.is_nested else tuple(size == 1 for size in value.shape)
        return type(value), value.dtype, value.device, value.requires_grad, ones
    if type(value) is tuple:
        return tuple(map(_outline, value))
    return value if isinstance(value, bool) else type(value)


class _Kind(NamedTuple):
    modes: tuple[bool, ...]
    arguments: Hashable


def _kind_of_call(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> _Kind:
    modes = (
        module.training,
        torch.is_grad_enabled(),
        *map(torch.is_autocast_enabled, ("cpu", "cuda")),
    )
    return _Kind(modes, (tuple(kwargs), _outline((*args, *kwargs.values()))))


class Member:
    """One module's part in its family. It holds no module, and so serves shallow copies too."""

    def __init__(self, forward: Callable[[], Any], reporter: Reporter, index: int | None) -> None:
        self.forward, self.reporter = forward, reporter  # `forward` gives the function to trace
        self.index = index  # of its entry in a cache
        self.key = object()  # in a checkpoint's notes
        self.called: Collection[str] = ()  # the children that are called and not traced
        self.latest: Graph | None = None
        self.obstacle: str | None = None  # why its next call must run its own code


class _Disguise(NamedTuple):
    """How a family's calls are shown to its graphs, so that more calls look alike."""

    without_views: frozenset[Any] = frozenset()  # the names of those containers in a cache
    collectors: hooks.Paths = frozenset()  # to modules with hooks that are mostly idle
    adapters: hooks.Paths = frozenset()  # to LoRA layers

    def put_on(
        self, member: Member, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], nn.Module, Sequence[kv_cache.View]]:
        """The call that guards see, the module that a graph runs on, and the views to close."""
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
        self._graphs: dict[Graph, _Kind] = {}  # oldest first
        self._disguise = _Disguise()
        self._failures: dict[_Kind, tuple[str, Cause]] = {}
        self._adapters: set[frozenset[str]] | None = set()  # so far; None if names must be kept
        weakref.finalize(self, frame.forget_sizes, self._name).atexit = False

    def run(
        self,
        member: Member,
        owner: nn.Module,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> tuple[Graph, Any]:
        """The graph that ran, and its result. `module` is the `owner`, or a copy of it."""
        try:
            saving = saved_tensor_hooks()
            notes = saving and checkpoints.current_pass(saving[0])
        except (AttributeError, TypeError, ValueError) as error:  # in both passes alike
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
            disguise = self._disguise
            call, given, views = disguise.put_on(member, module, args, kwargs)
            try:
                if graph := self._find(member, call) or self._compile(
                    member, call, views, disguise
                ):
                    if notes and isinstance(notes, checkpoints.FirstPass):
                        notes.note_graph(member.key, owner, (graph, disguise))
                    member.latest = graph
                    return graph, graph.run(call["forward"], given, call["args"], call["kwargs"])
            finally:
                for view in views:
                    view.close()

    def _run_again(
        self, how: Any, member: Member, module: nn.Module, args: Sequence[Any], kwargs: Any
    ) -> tuple[Graph, Any]:
        if how is None:
            raise CaptureFailed("the checkpoint's first pass ran its own code.", Cause.FIRST_PASS)
        graph, disguise = how
        call, given, views = disguise.put_on(member, module, args, kwargs)
        try:
            run = graph.run if graph.suits(call) else graph.run_again
            return graph, run(call["forward"], given, call["args"], call["kwargs"])
        finally:
            for view in views:
                view.close()

    def _find(self, member: Member, call: dict[str, Any]) -> Graph | None:
        # With gradients the order is fixed, so that a call that another library's checkpoint
        # repeats finds the same graph.
        latest = None if torch.is_grad_enabled() else member.latest
        if latest is not None and latest.suits(call):
            return latest
        for graph in self._graphs:
            if graph is not latest and graph.suits(call):
                return graph
        return None

    def _compile(
        self, member: Member, call: dict[str, Any], views: Sequence[Any], disguise: _Disguise
    ) -> Graph | None:
        """It gives None if the call must be disguised anew."""
        if is_intercepted():
            raise CaptureFailed(_INTERCEPTED)
        module = call["module"]
        kind = _kind_of_call(module, call["args"], call["kwargs"])
        failure = self._failures.get(kind)
        if failure and failure[1] is not Cause.LIMIT:
            raise CaptureFailed(*failure)
        if reason := hooks.interference(module, member.called):
            if not (found := hooks.paths_to(module, hooks.has_collector) - disguise.collectors):
                raise CaptureFailed(reason, Cause.HOOKS)
            self._disguise = disguise._replace(collectors=disguise.collectors | found)
            return None
        if failure and all(graph.is_alive() for graph in self._graphs):
            raise CaptureFailed(*failure)
        with frame.compiling:
            # Another thread may have been at work while this one waited.
            if disguise is not self._disguise or failure is not self._failures.get(kind):
                return None
            self._failures.pop(kind, None)
            if graph := self._find(member, call):
                return graph
            if self._adapters is not None and not member.called:
                self._adapters |= {adapters.active_names(module)} - {frozenset()}
                layers = hooks.paths_to(module, adapters.is_lora_layer)
                if len(self._adapters) > _FEW_ADAPTERS and layers - disguise.adapters:
                    self._disguise = disguise._replace(adapters=disguise.adapters | layers)
                    return None
            try:
                graph = self._add_graph(member, call, views, kind)
            except kv_cache.CannotImitate as refusal:
                refused = disguise.without_views | {refusal.args[0]}
                self._disguise = disguise._replace(without_views=refused)
            except adapters.NamesAreSeen:
                self._adapters, self._disguise = None, disguise._replace(adapters=frozenset())
            except CaptureFailed as error:
                self._failures[kind] = str(error), error.cause
                error.forget = lambda: self._failures.pop(kind, None)
                raise
            return graph

    def _add_graph(
        self, member: Member, call: dict[str, Any], views: Sequence[Any], kind: _Kind
    ) -> Graph:
        self._graphs = {graph: each for graph, each in self._graphs.items() if graph.is_alive()}
        alike = [graph for graph, each in self._graphs.items() if each == kind]
        same_modes = [graph for graph, each in self._graphs.items() if each.modes == kind.modes]
        nearest = [None, *self._graphs, *same_modes, *alike][-1]
        cause = nearest.why_unsuited(call) if nearest else None
        if len(self._graphs) >= _MOST_GRAPHS or len(alike) >= _MOST_ALIKE:
            raise CaptureFailed(
                "what its code depends on keeps changing, and it has its full share of graphs. "
                f"Last, {cause}. To capture it, keep that the same, or make it a tensor.",
                Cause.LIMIT,
            )
        # A new rank would make every size symbolic, the rows' width among them.
        given = (*call["args"], *call["kwargs"].values())
        rank = next((each.ndim for each in given if isinstance(each, torch.Tensor)), 0)
        options = self._options._replace(renames_adapters=bool(self._disguise.adapters))
        with member.reporter.compiling(cause):
            graph = Graph(f"{self._name}{rank}d", call, options, views)
        self._graphs = {**self._graphs, graph: kind}
        return graph
