"""What stands in for a captured block's forward."""

import contextlib
import copy
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from normcupy._frameworks.torch.private import is_intercepted
from normcupy.torch._blocks import caches
from normcupy.torch._blocks.capture import RUN_ONLY, CaptureFailed, Graph, compiling, set_eval_frame
from normcupy.torch._patch import children
from normcupy.torch._patch.programs import Programs
from normcupy.torch._patch.report import PatchReport

_MOST_GRAPHS = 64  # of a family
_MOST_ALIKE = 12  # of those, for one kind of call
_A_MOMENT = 2.0  # seconds
_INTERCEPTED = "a tracer, a transform or a dispatch mode was active"
_family_numbers = itertools.count()


class Notice:
    """Says once that a model is compiling, when that has taken more than a moment in all."""

    def __init__(self) -> None:
        self._seconds_left, self._said = _A_MOMENT, False

    def _say(self) -> None:
        if not self._said:
            self._said = True
            logging.getLogger("normcupy").warning(
                "normcupy is compiling this model's blocks. Later calls reuse them."
            )

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        timer, start = threading.Timer(self._seconds_left, self._say), time.monotonic()
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._seconds_left -= time.monotonic() - start


class Family:
    """The graphs that like blocks share, oldest first."""

    def __init__(self, name: str, notice: Notice) -> None:
        self.name, self.notice = f"{name}_{next(_family_numbers)}", notice
        self.graphs: dict[Graph, Hashable] = {}  # and the kind of call; replaced, never changed
        self.failures: dict[Hashable, str] = {}

    def obstacle(self, call: Hashable) -> str | None:
        if call in self.failures:
            return self.failures[call]
        self.graphs = {graph: each for graph, each in self.graphs.items() if graph.is_compiled()}
        if len(self.graphs) >= _MOST_GRAPHS or [*self.graphs.values()].count(call) >= _MOST_ALIKE:
            return "what its code depends on keeps changing, and it has its full share of graphs"
        return None


def _outline(value: Any) -> Any:
    """What of an argument is likely to choose a way through the code."""
    if isinstance(value, torch.Tensor):
        ones = None if value.is_nested else tuple(size == 1 for size in value.shape)
        return type(value), value.dtype, value.device, value.requires_grad, ones
    if type(value) is tuple:
        return tuple(map(_outline, value))
    return value if isinstance(value, bool) else type(value)


def _kind_of_call(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    modes = (
        module.training,
        torch.is_grad_enabled(),
        *map(torch.is_autocast_enabled, ("cpu", "cuda")),
    )
    return modes, tuple(kwargs), _outline((*args, *kwargs.values()))


def _interference(block: nn.Module) -> str | None:
    """Dynamo would run such code once, on fake tensors, and replay only some of its effects."""
    for name, module in itertools.islice(block.named_modules(), 1, None):
        if children.has_hooks(module):
            return f"its {name} has hooks"
        if children.is_wrapped(module):
            return f"something else has replaced the forward of its {name}"
        if module._compiled_call_impl is not None:
            return f"its {name} is compiled already"
    return None


def _counted(texts: Sequence[str]) -> str:
    return "; ".join(f"{n} x {text}" if n > 1 else text for text, n in Counter(texts).items())


class Block:
    """It holds no module, and so serves a module's shallow copies too."""

    method = "forward"

    def __init__(
        self,
        module: nn.Module,
        family: Family,
        programs: Programs | None,
        report: PatchReport | None,
        name: str,
    ) -> None:
        """`programs` serve the calls that no graph does."""
        self._original: Any = children.unpatched(type(module), "forward")
        self._index = caches.layer_index(module)
        self._family, self._programs, self._report, self._name = family, programs, report, name
        self._latest: Graph | None = None

    def __deepcopy__(self, memo: Any) -> "Block":
        duplicate = copy.copy(self)
        duplicate._programs, duplicate._report = copy.deepcopy(self._programs), None
        return duplicate

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The forward's result, or NotImplemented where its own code must run."""
        if is_dynamo_compiling():
            return NotImplemented
        outer = set_eval_frame(None)
        try:
            if outer is not None:  # torch.compile is at work on the caller
                return NotImplemented
            # The guards on tensors tell of tracers and transforms, but not of these.
            if _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
                raise CaptureFailed(_INTERCEPTED)
            if children.all_have_hooks():  # which Dynamo has no guard on
                raise CaptureFailed("every module has hooks")
            if self._index is None or not (found := caches.find_caches((*args, *kwargs.values()))):
                return self._run_graph(module, args, kwargs)
            if reason := caches.obstacle(found, self._index):
                raise CaptureFailed(reason)
            caches.open_views(found, self._index)
            try:
                return self._run_graph(module, args, kwargs)
            finally:
                caches.close_views(found)
        except CaptureFailed as failure:
            if self._report is not None:
                self._report.left[self._name] = f"a call was not captured: {failure}"
                if self._latest is None:
                    self._report.replaced.pop(self._name, None)
            forget = failure.forget
        finally:
            set_eval_frame(outer)
        try:
            result = NotImplemented
            if self._programs is not None:
                result = self._programs.run(module, args, kwargs)
            if result is NotImplemented:
                result = self._original.forward(module, *args, **kwargs)
        except Exception:
            if forget:  # the input was at fault, and not the code
                forget()
            raise
        return result

    def _run_graph(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        graphs: Any = self._family.graphs
        # With gradients the order is fixed, so that a checkpoint's second pass saves the same.
        if self._latest is not None and not torch.is_grad_enabled():
            graphs = (self._latest, *graphs)
        for graph in graphs:
            if graph.has_same_classes():
                set_eval_frame(RUN_ONLY)
                try:
                    result = graph.run(self._original.forward, module, args, kwargs)
                finally:
                    set_eval_frame(None)
                if result is not NotImplemented:
                    break
        else:
            graph, result = self._compile(module, args, kwargs)
        if graph is not self._latest:
            self._latest = graph
            self._describe(module, graph)
        if self._report is not None:
            self._report._runs[graph.fused] += 1
        return result

    def _compile(
        self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Graph, Any]:
        if is_intercepted():
            raise CaptureFailed(_INTERCEPTED)
        family, call = self._family, _kind_of_call(module, args, kwargs)
        with compiling:
            if reason := family.obstacle(call) or _interference(module):
                raise CaptureFailed(reason)
            graph = Graph(family.name, module)
            try:
                with family.notice.timing():
                    return graph, graph.compile_and_run(
                        self._original.forward, module, args, kwargs, lean=self._index is not None
                    )
            except CaptureFailed as failure:
                family.failures[call] = str(failure)
                failure.forget = lambda: family.failures.pop(call, None)
                raise
            finally:
                if graph.is_compiled():
                    family.graphs = {**family.graphs, graph: call}
                    if self._report is not None:
                        self._report.graphs += 1

    def _describe(self, module: nn.Module, graph: Graph) -> None:
        if self._report is not None:
            self._report.replaced[self._name] = _counted(graph.fused) or "nothing in it fuses"
            if graph.left:
                self._report.left[self._name] = _counted(graph.left)
