"""NumPy as a formula's array library."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES
from normcupy._formula.evaluate import evaluate
from normcupy._formula.formula import Formula
from normcupy._formula.graph import Node, integer_arrays, leaves, number, substituted
from normcupy._formula.library import WORD_BITS, Library, Shape
from normcupy._formula.primitives import lowered

Array = np.ndarray[Any, Any]
_erf, _erfc = np.frompyfunc(math.erf, 1, 1), np.frompyfunc(math.erfc, 1, 1)


@functools.lru_cache(256)
def _row_last_order(row: Shape, ndim: int) -> tuple[Shape, Shape]:
    """Gives the order of axes that puts a row's last, and the order that undoes it."""
    order = (*(axis for axis in range(ndim) if axis not in row), *row)
    return order, tuple(map(order.index, range(ndim)))


class NumpyLibrary(Library):
    is_differentiated = False
    exp, log, sqrt, tanh = np.exp, np.log, np.sqrt, np.tanh
    sin, cos, log1p, expm1, floor, rint = np.sin, np.cos, np.log1p, np.expm1, np.floor, np.rint

    def _rows_last(self, x: Array) -> Array:
        return x.transpose(_row_last_order(self.axes, x.ndim)[0])

    def _rows_back(self, x: Array) -> Array:
        return x.transpose(_row_last_order(self.axes, x.ndim)[1])

    def operands(self, nodes: Sequence[Node], arrays: Mapping[str, Any]) -> dict[str, Array]:
        """Copies the arrays, since a result may be written over an input. Each row is contiguous in
        its copy, which spares `reduce_rows` a copy."""
        integers, copies = integer_arrays(n for n in nodes if n.primitive.is_integer), dict(arrays)
        for name in (node.detail for node in nodes if node.op == "array"):
            dtype = None if name in integers else self.real
            copies[name] = self._rows_back(
                np.array(self._rows_last(arrays[name]), dtype, order="C")
            )
        return copies

    def stop_gradient(self, x: Array) -> Array:
        return x

    def softplus(self, x: Array) -> Array:
        return np.logaddexp(x, 0)

    def where(self, condition: Array, a: Any, b: Any) -> Array:
        return np.where(condition, a, b).astype(self.real, copy=False)

    def sigmoid(self, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))

    def normal_cdf(self, x: Array) -> Array:
        return np.asarray(_erfc(x.astype(np.float64) * -math.sqrt(0.5)), x.dtype) * 0.5

    def erf(self, x: Array) -> Array:
        return np.asarray(_erf(x.astype(np.float64)), x.dtype)

    def rounded(self, x: Array, dtype: str) -> Array:
        return x.astype(NUMPY_DTYPES[dtype]).astype(x.dtype)

    def as_integer(self, x: Any, dtype: str) -> Array:
        return np.asarray(x).astype(dtype)

    def as_real(self, x: Array) -> Array:
        return x.astype(self.real)

    def arange(self, count: int, like: Array) -> Array:
        return np.arange(count)

    def as_word(self, x: Any) -> Array:
        return np.asarray(x).astype(np.uint64) & WORD_BITS

    def broadcast_to(self, x: Any, shape: Any, like: Array) -> Array:
        return np.broadcast_to(np.asarray(x, getattr(x, "dtype", like.dtype)), shape)

    def concatenate(self, arrays: Any, axis: int) -> Array:
        return np.concatenate(arrays, axis)

    def as_index(self, positions: Array) -> Array:
        return positions.astype(np.int64)

    def take_rows(self, table: Array, index: Array) -> Array:
        return table[np.arange(len(table))[:, None], index[..., 0]]

    def add_rows(self, terms: Array, index: Array, shape: Any) -> Array:
        sums = np.zeros(shape)
        np.add.at(sums, (np.arange(len(sums))[:, None], index[..., 0]), terms)
        return sums

    def reduce_rows(self, x: Array, name: str) -> Array:
        """NumPy sums pairwise only along contiguous memory, so each row is made contiguous."""
        rows = np.ascontiguousarray(self._rows_last(x))
        outer = rows.shape[: x.ndim - len(self.axes)]
        found = np.asarray(getattr(np, name)(rows.reshape(*outer, -1), -1))
        return self._rows_back(found.reshape(outer + (1,) * len(self.axes)))

    def row_mean(self, x: Array) -> Array:
        width = math.prod([x.shape[axis] for axis in self.axes])
        return self.reduce_rows(x, "sum") / x.dtype.type(width)

    def sum_to(self, x: Any, shape: Shape, like: Array) -> Array:
        """Sums in float64, since NumPy adds along leading axes one row after another, which loses
        too much in float32. The order of the terms is the same wherever the row's axes are."""
        if shape == self.shape:
            return np.broadcast_to(x, shape)
        order, _ = _row_last_order(self.axes, len(shape))
        terms = np.ascontiguousarray(self._rows_last(x)) if np.ndim(x) else x
        summed = tuple(place for place, a in enumerate(order) if shape[a] < self.shape[a])
        whole = np.broadcast_to(terms, [self.shape[axis] for axis in order])
        return self._rows_back(whole.sum(summed, np.float64, keepdims=True))

    def statistics(self, x: Array, eps: float, centered: bool) -> tuple[Any, Array]:
        mean = None
        if centered:
            mean = self.row_mean(x)
            # The second step takes out the first one's rounding, so a constant row centres to zero.
            mean = mean + self.row_mean(x - mean)
            x = x - mean
        variance = self.row_mean(x * x)
        return mean, np.where(np.isfinite(variance), 1 / np.sqrt(variance + eps), np.nan)


def value_of(node: Node, numbers: Mapping[str, float]) -> float:
    """Works out a node that depends on numbers alone."""
    results = lowered({"": node})
    constants = {each: number(each) for each in leaves(results.values(), "constant")}
    given: dict[Any, float] = {**numbers}
    given |= {each: each.detail for each in constants}
    # Unlike Python's floats, NumPy's divide by zero and overflow as a GPU does.
    typed = {name: np.float64(value) for name, value in given.items()}
    with np.errstate(all="ignore"):
        formula = Formula(substituted(results, constants), typed)
        return float(evaluate(formula, {}, NumpyLibrary(np.float64))[""])
