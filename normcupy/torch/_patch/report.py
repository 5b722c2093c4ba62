"""What `patch` tells its user: the report, warnings, and the progress of a long compile."""

import contextlib
import copy
import enum
import logging
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from normcupy.torch._replay import REPLAYED

WAITING = "captured at its first call"
_FIRST_NOTICE, _BETWEEN_NOTICES = 2.0, 10.0  # These are seconds spent compiling.
_MOST_NAMES = 4  # One line of a report lists this many names.
_log = logging.getLogger("normcupy")


class Cause(enum.Enum):
    """Why a module runs its own code."""

    THIS_CALL = enum.auto()  # Something about this call is in the way, and the next may do better.
    FIRST_PASS = enum.auto()  # A checkpoint's first pass did, and has reported why.
    HOOKS = enum.auto()
    LIMIT = enum.auto()  # It has as many graphs as it may.
    CODE = enum.auto()  # Its code cannot be captured.


def _ranges(numbers: Sequence[int]) -> str:
    starts = [n for n in sorted(numbers) if n - 1 not in numbers]
    ends = [n for n in sorted(numbers) if n + 1 not in numbers]
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return text if len(numbers) == 1 else f"[{text}]"


def _listed(names: Sequence[str]) -> str:
    """Lists modules' names. Those that differ in their first number are joined, as in
    `layers.[0-23].norm`."""
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(|.*?\.)(0|[1-9]\d*)(|\..*)", name):
            groups[match[1], match[3]].append(int(match[2]))
        else:
            groups[name or "the model itself", ""] = []
    texts = [f"{a}{_ranges(numbers) if numbers else ''}{b}" for (a, b), numbers in groups.items()]
    more = f" and {len(texts) - _MOST_NAMES} more" if len(texts) > _MOST_NAMES else ""
    return ", ".join(texts[:_MOST_NAMES]) + more


def _counted(texts: Sequence[str]) -> str:
    return "; ".join(f"{n} x {text}" if n > 1 else text for text, n in Counter(texts).items())


@dataclass(repr=False)
class PatchReport:
    """What `patch` did, which later calls of the model keep up to date. Print it for a summary.

    By module name, `replaced` says what was fused in that module's latest call, and `left` says why
    that call ran its own code. No module is in both. `unfused` says why some ops within a captured
    module stay torch's. `graphs` counts the graphs compiled so far, and `fused` says how often each
    fused region has run. With `cuda_graphs=True`, `replayed` names the modules whose latest call
    was a replay, and `not_replayed` says why another's was not.

    Example:
        >>> import torch, normcupy.torch
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(8))
        >>> report = normcupy.torch.patch(model, blocks=False)
        >>> report.replaced, report.left
        ({'0': 'captured at its first call'}, {})
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, tuple[str, ...]] = field(default_factory=dict, init=False, compare=False)
    graphs: int = field(default=0, init=False, compare=False)
    replayed: set[str] = field(default_factory=set, init=False, compare=False)
    not_replayed: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    # This has each module's class, in the model's order.
    _classes: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    _blocks: list[str] = field(default_factory=list, init=False, compare=False)
    # These modules' entries only point to the captured module around them.
    _within: set[str] = field(default_factory=set, init=False, compare=False)
    # This counts the calls of each graph, which is known by its regions.
    _runs: Counter[tuple[str, ...]] = field(default_factory=Counter, init=False, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(PatchReport()) | state)  # Older pickles have fewer fields.

    @property
    def fused(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for regions, calls in [*self._runs.items()]:
            for region in regions:
                counts[region] += calls
        return dict(counts)

    def _heading(self) -> str:
        names = self._blocks or [*self.replaced, *self.left]
        waiting = sum(self.replaced.get(name) == WAITING for name in names)
        captured = sum(name in self.replaced for name in names) - waiting
        noun = "blocks" if self._blocks else "modules"
        text = f"{captured} of {len(names)} {noun} are captured now."
        if waiting:
            text += f" {waiting} will be tried at their first call."
        return f"{text} Graphs compiled: {self.graphs}."

    def _section(self, title: str, entries: dict[str, str]) -> list[str]:
        """Gives the lines of a section, in which each text appears once, after all the modules that
        it is about."""
        groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in {**self._classes, **entries}:
            if name in entries:
                groups[entries[name]][self._classes.get(name, "Module")].append(name)
        lines = [title] if groups else []
        for text, classes in groups.items():
            modules = "; ".join(f"{_listed(names)} ({kind})" for kind, names in classes.items())
            lines.append(f"  {modules}: {text}")
        return lines

    def __repr__(self) -> str:
        replaced = {**self.replaced}
        fused = {k: v for k, v in replaced.items() if v != WAITING and k not in self._within}
        lines = [
            self._heading(),
            *self._section("Fused:", fused),
            *self._section("Not called yet:", {k: v for k, v in replaced.items() if v == WAITING}),
            *self._section("Left to their own code:", {**self.left}),
            *self._section("Replayed:", dict.fromkeys([*self.replayed], "as a CUDA graph")),
            *self._section("Not replayed:", {**self.not_replayed}),
        ]
        if reasons := {text: None for texts in [*self.unfused.values()] for text in texts}:
            lines += [
                "Ops that stay torch's within captured modules:",
                *(f"  {r}" for r in reasons),
            ]
        if runs := self.fused:
            lines += ["Fused regions run so far:", *(f"  {n} x {text}" for text, n in runs.items())]
        return "\n".join(lines)


class Notices:
    """This remembers what has been logged about one model, so that no warning is repeated."""

    def __init__(self) -> None:
        self.warned: set[Cause] = set()
        self._seconds, self._next_notice, self._graphs = 0.0, _FIRST_NOTICE, 0

    @contextlib.contextmanager
    def progress(self, subject: str) -> Iterator[None]:
        """Logs now and then while a graph is compiled. Only one is compiled at a time."""
        start, done = time.monotonic() - self._seconds, threading.Event()

        def tell() -> None:
            while not done.wait(start + self._next_notice - time.monotonic()):
                _log.warning(
                    "normcupy is compiling graph %d of this model, for %s, after %.0f s in all. "
                    "Later calls reuse it.",
                    self._graphs + 1, subject, self._next_notice,
                )  # fmt: skip
                self._next_notice += _BETWEEN_NOTICES

        (thread := threading.Thread(target=tell)).start()
        try:
            yield
            self._graphs += 1
        finally:
            done.set()
            thread.join()
            self._seconds = time.monotonic() - start


class Reporter:
    """A reporter keeps one module's entries in the report up to date."""

    def __init__(
        self, report: PatchReport, notices: Notices, name: str, kind: str, lists_parts: bool
    ) -> None:
        """With `lists_parts`, the report goes on naming this module's parts while it is captured
        whole."""
        self._report, self._notices, self._name = report, notices, name
        self._subject = f"{name} ({kind})" if name else kind
        self._lists_parts, self._was_captured = lists_parts, False
        # These are the latest call's fused regions, its reasons for leaving ops, and its entry.
        self._latest: tuple[Any, Any, str] = None, None, ""

    def without_report(self) -> "Reporter":
        duplicate = copy.copy(self)
        duplicate._report = PatchReport()
        return duplicate

    def ran(self, fused: tuple[str, ...], left: tuple[str, ...], is_whole: bool = True) -> None:
        report, name = self._report, self._name
        report._runs[fused] += 1
        regions, reasons, text = self._latest
        if fused == regions and left == reasons and report.replaced.get(name) is text:
            return
        text = _counted(fused) or "nothing in it fuses"
        self._latest, self._was_captured = (fused, left, text), True
        prefix = f"{name}." if name else ""
        named = (*report.replaced, *report.left) if is_whole else ()
        for part in (each for each in named if each.startswith(prefix) and each != name):
            for entries in (report.left, report.unfused):
                entries.pop(part, None)
            if self._lists_parts:
                report.replaced[part] = f"captured within {name or 'the model'}"
                report._within.add(part)
            else:
                report.replaced.pop(part, None)
        report.left.pop(name, None)
        report._within.discard(name)
        report.replaced[name] = text
        if left:
            report.unfused[name] = tuple(dict.fromkeys(left))
        else:
            report.unfused.pop(name, None)

    def replayed(self, status: str) -> None:
        """Notes that the latest call was replayed, or why it was not."""
        if status == REPLAYED:
            self._report.replayed.add(self._name)
            self._report.not_replayed.pop(self._name, None)
        else:
            self._report.replayed.discard(self._name)
            self._report.not_replayed[self._name] = status

    def left(self, reason: str, cause: Cause) -> None:
        """Notes that the module ran its own code. If it has lost its capture for good, a warning is
        logged, once for each cause in a model."""
        self._report.replaced.pop(self._name, None)
        self._report.unfused.pop(self._name, None)
        self._report.replayed.discard(self._name)
        self._report.not_replayed.pop(self._name, None)
        self._report.left[self._name] = f"not captured: {reason}"
        is_loss = cause is Cause.LIMIT or (self._was_captured and cause is not Cause.THIS_CALL)
        if is_loss and cause not in self._notices.warned:
            self._notices.warned.add(cause)
            _log.warning(
                "normcupy no longer captures %s whole, so less of it is fused: %s "
                "Print the report that patch returned to see every module.",
                self._subject, reason,
            )  # fmt: skip

    @contextlib.contextmanager
    def compiling(self, cause: str | None) -> Iterator[None]:
        """Logs and counts a compile. `cause` says why the earlier graphs do not serve, if there are
        any."""
        if cause:
            _log.info("Recompiling %s, because %s.", self._subject, cause)
        with self._notices.progress(self._subject):
            yield
        self._report.graphs += 1
