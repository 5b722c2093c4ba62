"""What evaluating a formula needs of an array library, beyond its arrays' operators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from normcupy._formula.graph import Node

Shape = tuple[Any, ...]
WORD_BITS = 0xFFFFFFFF


class Library:
    """The array functions that a formula is evaluated with. NumPy, torch and JAX each have a
    subclass. JAX derives its own backward passes, so its class lacks what only they use."""

    # A framework may differentiate what it evaluates, so a backward pass must treat the statistics
    # as functions of x, and not as saved constants.
    is_differentiated = True

    exp: Callable[..., Any]
    log: Callable[..., Any]
    sqrt: Callable[..., Any]
    tanh: Callable[..., Any]
    sin: Callable[..., Any]
    cos: Callable[..., Any]
    erf: Callable[..., Any]
    log1p: Callable[..., Any]
    expm1: Callable[..., Any]
    floor: Callable[..., Any]
    rint: Callable[..., Any]
    sigmoid: Callable[..., Any]
    softplus: Callable[..., Any]
    normal_cdf: Callable[..., Any]
    stop_gradient: Callable[..., Any]
    where: Callable[..., Any]
    concatenate: Callable[..., Any]
    broadcast_to: Callable[..., Any]  # (x, shape, like); a number takes like's dtype and device

    rounded: Callable[..., Any]  # (x, dtype)
    as_integer: Callable[..., Any]  # (x, dtype)
    as_real: Callable[..., Any]
    arange: Callable[..., Any]  # (count, like)
    # This gives an integer's low 32 bits, as a number that is not negative.
    as_word: Callable[..., Any]

    # This takes x and a name that all three libraries have, such as "sum" or "amax".
    reduce_rows: Callable[..., Any]
    statistics: Callable[..., Any]  # (x, eps, centered), which gives the mean and rstd
    normalize: Callable[..., Any]  # (x, eps, centered), if the library is differentiated

    # RoPE's tables need these.
    as_index: Callable[..., Any]
    take_rows: Callable[..., Any]  # (table, index)

    # Only backward passes need these.
    add_rows: Callable[..., Any]  # (terms, index, shape), which is the transpose of `take_rows`
    sum_to: Callable[..., Any]  # (x, shape, like); x is first broadcast to the whole shape
    differentiable_statistics: Callable[..., Any]  # (x, mean, rstd)

    def __init__(
        self, real: Any, axes: Shape = (), shape: Shape = (), *, is_backward: bool = False
    ) -> None:
        """`real` is the arithmetic's dtype, `axes` are a row's, and `shape` is the whole shape that
        the formula's arrays broadcast to."""
        self.real, self.axes, self.shape, self.is_backward = real, axes, shape, is_backward

    def for_rows(self, axes: Shape, shape: Shape, *, is_backward: bool = False) -> Self:
        return type(self)(self.real, axes, shape, is_backward=is_backward)

    def operands(self, nodes: Sequence[Node], arrays: Mapping[str, Any]) -> Mapping[str, Any]:
        """Gives the values of the arrays among these nodes, in the dtypes that they are read
        in. A framework's arrays have been widened already."""
        return arrays

    def row_mean(self, x: Any) -> Any:
        return self.reduce_rows(x, "mean")

    def whole_rows(self, x: Any) -> Any:
        """Broadcasts x along the row's axes, as a kernel sees it."""
        shape = [self.shape[axis] if axis in self.axes else n for axis, n in enumerate(x.shape)]
        return self.broadcast_to(x, shape, x)

    def multiply_words(self, words: Any, factor: int) -> tuple[Any, Any]:
        """Gives the high and the low word of each product."""
        product = words * factor
        return (product >> 32) & WORD_BITS, product & WORD_BITS
