"""What `patch` did."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(repr=False)
class PatchReport:
    """What `patch` did, which later calls of the model keep up to date. Print it for a summary.

    `replaced` says, by module name, what now runs in that module. `left` says why a module, or
    some part or call of it, was left to its own code. With `blocks=True`, `graphs` counts the
    graphs compiled so far, and `fused` says how often each fused region has run.

    Example:
        >>> import torch, normcupy.torch
        >>> report = normcupy.torch.patch(torch.nn.Sequential(torch.nn.RMSNorm(8)))
        >>> report.replaced, report.left
        ({'0': 'rms_norm'}, {})
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    graphs: int = field(default=0, init=False, compare=False)
    _classes: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    # The calls of each graph, which is known by its regions.
    _runs: Counter[tuple[str, ...]] = field(default_factory=Counter, init=False, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_runs": Counter()} | state)  # older pickles have none

    @property
    def fused(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for regions, calls in self._runs.items():
            for region in regions:
                counts[region] += calls
        return dict(counts)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left alone", self.left)):
            lines.append(f"{title}: {len(entries)}")
            counts = Counter(
                (self._classes.get(name, name), text) for name, text in entries.items()
            )
            lines += [f"  {count:4} x {kind}: {text}" for (kind, text), count in counts.items()]
        if self.graphs:
            fused = self.fused
            lines.append(
                f"Graphs compiled: {self.graphs}. Fused regions run: {sum(fused.values())}"
            )
            lines += [f"  {count:4} x {region}" for region, count in fused.items()]
        return "\n".join(lines)
