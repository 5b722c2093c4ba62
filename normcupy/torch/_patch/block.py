"""The stand-in that runs in place of a captured module's method."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from normcupy._frameworks.torch.private.capture import frame_callback
from normcupy.torch._patch.capture import CaptureFailed
from normcupy.torch._patch.family import Family, Member
from normcupy.torch._patch.report import Cause, Reporter
from normcupy.torch._patch.stages import Stages


class Block:
    """A block runs its module as one graph if it can, or else in stages, or else as the module's
    own code. That code then calls the module's parts, which may have stand-ins of their own."""

    def __init__(
        self,
        original: type,
        method: str,
        family: Family,
        stages: Stages | None,
        reporter: Reporter,
        index: int | None,
    ) -> None:
        self.method, self.family, self._stages = method, family, stages
        self.member = Member(functools.partial(getattr, original, method), reporter, index)

    def __deepcopy__(self, memo: Any) -> "Block":
        """Gives a copy that shares the graphs, but not the report."""
        duplicate = copy.copy(self)
        duplicate.member = member = copy.copy(self.member)
        member.reporter = member.reporter.without_report()
        return duplicate

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Gives the method's result, or NotImplemented if torch.compile is tracing the caller."""
        if is_dynamo_compiling() or frame_callback() is not None:
            return NotImplemented
        member = self.member
        try:
            graph, result = self.family.run(member, module, module, args, kwargs)
        except CaptureFailed as error:
            reason, cause, allow_retry = str(error), error.cause, error.allow_retry
        else:
            member.reporter.ran(graph.fused, graph.left)
            if status := graph.replay_status():
                member.reporter.replayed(status)
            return result
        try:
            return self._run_in_parts(module, args, kwargs, reason, cause)
        except Exception:
            # The module's own code fails on this input too, so a later call may yet be captured.
            if allow_retry:
                allow_retry()
            raise

    def _run_in_parts(
        self, module: nn.Module, args: Any, kwargs: Any, reason: str, cause: Cause
    ) -> Any:
        forward, reporter = self.member.forward(), self.member.reporter
        fused: tuple[str, ...] = ()
        result = NotImplemented
        if self._stages is not None:
            with contextlib.suppress(CaptureFailed):
                graphs, result = self._stages.run(self.member, module, args, kwargs)
                fused = tuple(region for graph in graphs for region in graph.fused)
        if result is NotImplemented:
            result = forward(module, *args, **kwargs)
        if fused:
            reporter.ran(fused, tuple(text for graph in graphs for text in graph.left), False)
        elif cause is not Cause.FIRST_PASS:
            reporter.left(reason, cause)
        return result
