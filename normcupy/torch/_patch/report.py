"""What `patch` did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class PatchReport:
    """By module name: what now runs in each `replaced` module, and why each in `left` was left.

    A replaced module is added to `left` too if a later call has to run its own code.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _classes: dict[str, str] = field(default_factory=dict, init=False, compare=False)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left alone", self.left)):
            lines.append(f"{title}: {len(entries)}")
            counts = Counter(
                (self._classes.get(name, name), text) for name, text in entries.items()
            )
            lines += [f"  {count:4} x {kind}: {text}" for (kind, text), count in counts.items()]
        return "\n".join(lines)
