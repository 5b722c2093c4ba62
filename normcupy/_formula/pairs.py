"""A row's pairs of columns, on any array library."""

import math
from collections.abc import Container
from typing import Any

from normcupy._formula.graph import Pairing

Shape = tuple[Any, ...]


def paired_axes(whole: Shape, row: Container[int], pairing: Pairing) -> int:
    """The first of the fewest last axes that hold whole periods."""
    for first in reversed(range(len(whole))):
        if first not in row:
            break
        if math.prod(whole[first:]) % pairing.period == 0:
            return first
    raise ValueError(f"the formula's rows in shape {whole} cannot be paired as {pairing}")


def paired_channels(x: Any, pairing: Pairing) -> Any:
    """Of a last axis that is one period. torch's older batching cannot slice a whole axis."""
    return x[..., : pairing.span] if pairing.span < pairing.period else x


class WithPairs:
    """Adds the pairs' primitives to a library that has `broadcast_to` and `concatenate`."""

    def __init__(self, library: Any, whole: Shape) -> None:
        """`whole` is the shape that the formula's arrays broadcast to."""
        self._library, self._whole = library, whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)

    def _shapes(self, x: Any, pairing: Pairing) -> tuple[Shape, Shape]:
        """The result's, and the same with an axis of periods in place of the paired axes."""
        first = paired_axes(self._whole, range(len(self._whole)), pairing)
        outer, inner = tuple(x.shape[:first]), self._whole[first:]
        return outer + inner, (*outer, math.prod(inner) // pairing.period)

    def _joined(self, first: Any, second: Any, rest: Any, pairing: Pairing) -> Any:
        runs = self._library.concatenate([first, second], -1)
        paired = runs.reshape(*runs.shape[:-2], pairing.span)
        has_rest = pairing.span < pairing.period
        return self._library.concatenate([paired, rest], -1) if has_rest else paired

    def partner(self, x: Any, pairing: Pairing) -> Any:
        (shape, periods), (distance, span, period) = self._shapes(x, pairing), pairing
        x = self._library.broadcast_to(x, shape, x).reshape(*periods, period)
        runs = paired_channels(x, pairing).reshape(*periods, span // (2 * distance), 2 * distance)
        first, second = runs[..., :distance], runs[..., distance:]
        return self._joined(second, first, x[..., span:], pairing).reshape(shape)

    def is_first(self, x: Any, pairing: Pairing) -> Any:
        return self._pattern(x, pairing, 0.0)

    def is_paired(self, x: Any, pairing: Pairing) -> Any:
        return self._pattern(x, pairing, 1.0)

    def _pattern(self, x: Any, pairing: Pairing, on_second: float) -> Any:
        (shape, periods), (distance, span, period) = self._shapes(x, pairing), pairing
        run, rest = (*periods, span // (2 * distance), distance), (*periods, period - span)
        parts = ((1.0, run), (on_second, run), (0.0, rest))
        first, second, others = (self._library.broadcast_to(*part, x) for part in parts)
        return self._joined(first, second, others, pairing).reshape(shape) > 0
