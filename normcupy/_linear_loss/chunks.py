"""Both passes of the loss, for any framework's arrays.

A summed loss makes its gradients in the forward pass, while each chunk's logits are at hand, and
scales them in the backward pass. Otherwise the backward pass computes the logits again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from normcupy._base.dtypes import arithmetic_dtype, dtype_name
from normcupy._formula.graph import apply, where
from normcupy._fuse.function import fuse
from normcupy._fuse.promotion import Type
from normcupy.losses import row_losses

# With fewer rows, a product would wait for the weight and its gradient to cross memory. Few
# classes take more rows, so that a chunk is worth its launches.
CHUNK_ROWS, CHUNK_LOGITS, ROW_MULTIPLE = 2048, 2**25, 128

Wanted = Sequence[bool]  # whether x, the weight and the bias each need a gradient
NO_GRADIENTS = (False, False, False)
# A step takes the sums so far and a chunk of each array. It gives the new sums, and its own rows of
# each result.
Step = Callable[[Any, Sequence[Any]], tuple[Any, Sequence[Any]]]


class Options(NamedTuple):
    ignore_index: int
    smoothing: float | None
    softcap: float | None
    z_loss: float | None
    is_summed: bool


class Framework:
    """What the passes need of a framework. These methods suit one that runs each op at once."""

    overwrites = True  # whether a chunk's gradient may take the place of its logits

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype, copy=False)

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return self.xp.concatenate(arrays)

    def add_product(self, total: Any, a: Any, b: Any, dtype: Any) -> Any:
        """Gives total + a @ b in `dtype`. It may overwrite the total, which is None at first."""
        if total is None:
            return self.cast(a @ b, dtype)
        total += a @ b
        return total

    def scan(self, step: Step, arrays: Sequence[Any], size: int) -> tuple[Any, Sequence[Any]]:
        """Runs a step on each `size` rows of the arrays, and joins its results."""
        sums, pieces = (None, None), []
        for start in range(0, max(len(arrays[0]), 1), size):
            sums, piece = step(sums, [each[start : start + size] for each in arrays])
            pieces.append(piece)
        return sums, [self.concatenate(each) for each in zip(*pieces, strict=True)]


def product_dtype(x: Any, weight: Any, bias: Any) -> str:
    """Gives the dtype that x and the weight are multiplied in. A bias is added afterwards."""
    dtypes = [dtype_name(each.dtype) for each in (x, weight, bias) if each is not None]
    real = arithmetic_dtype(*dtypes)
    return dtypes[0] if dtypes[0] == dtypes[1] and real == "float32" else real


def _chunk_rows(rows: int, classes: int) -> int:
    """Shares the rows about evenly among the fewest chunks."""
    count = -(-rows // max(CHUNK_ROWS, CHUNK_LOGITS // classes))
    return 1 if rows == 0 else -(-rows // (count * ROW_MULTIPLE)) * ROW_MULTIPLE


@fuse
def _chunk_loss(logits: Any, bias: Any, labels: Any, cotangent: Any, *options: Any) -> Any:
    """Gives each row's loss. With a cotangent for each row, it gives the logits' gradient too."""
    logits.reduce_over(-1)
    if bias is not None:
        logits = logits.made(logits.value_of(logits) + logits.value_of(bias), logits.type)
    losses, counted, slope = row_losses(logits, labels, *options)
    if cotangent is None:
        return losses
    scaled = slope() * logits.value_of(cotangent.with_reduced_axes())
    return losses, logits.made(where(logits.value_of(counted) > 0, scaled, 0), logits.type)


@fuse
def _scaled(gradient: Any, factor: Any, dtype: str) -> Any:
    """Keeps zeros, since the factor is infinite if a mean has no label that counts."""
    value, scale = gradient.value_of(gradient), gradient.value_of(factor)
    finite = where(apply("abs", scale) < math.inf, scale, 0)
    node = value * where(apply("abs", value) <= 0, finite, scale)
    return gradient.made(node, Type(dtype, ndim=gradient.ndim))


def run(
    framework: Framework,
    inputs: Sequence[Any],
    cotangent: Any,
    options: Options,
    wanted: Wanted,
) -> tuple[Any, list[Any]]:
    """Gives the loss, and the wanted gradients for a cotangent, which is 1 if it is None.

    `inputs` are x, the weight, the bias and the labels. Gradients that are sums over the rows come
    in the loss's dtype.
    """
    xp, (x, weight, bias, labels) = framework.xp, inputs
    rows, real = math.prod(labels.shape), getattr(xp, arithmetic_dtype(dtype_name(x.dtype)))

    def step(sums: Any, chunk: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        (dweight, dbias), (x, labels, *cotangent) = sums, chunk
        logits = framework.cast(x @ weight.T, x.dtype)
        if not cotangent:
            return sums, [_chunk_loss(logits, bias, labels, None, *options[:4])]
        out = (None, logits) if framework.overwrites else None
        losses, dlogits = _chunk_loss(logits, bias, labels, *cotangent, *options[:4], out=out)
        dx = [framework.cast(dlogits @ weight, x.dtype)] if wanted[0] else []
        if wanted[1]:
            dweight = framework.add_product(dweight, dlogits.T, x, real)
        if wanted[2]:
            dbias = dlogits.sum(0, dtype=real) + (0 if dbias is None else dbias)
        return (dweight, dbias), [losses, *dx]

    arrays = [x.reshape(rows, x.shape[-1]), labels.reshape(rows)]
    if any(wanted):
        ones = xp.ones_like(arrays[1], dtype=real)
        arrays.append(ones if cotangent is None else ones * cotangent.reshape(-1))
    sums, (losses, *dx) = framework.scan(step, arrays, _chunk_rows(rows, weight.shape[0]))
    loss = losses.sum() if options.is_summed else losses.reshape(labels.shape)
    return loss, [dx[0].reshape(x.shape) if dx else None, *sums]


def made_early(x: Any, options: Options, wanted: Wanted) -> Wanted:
    """Says which gradients the forward pass makes. In float16 it makes none, since they need a loss
    scaler's factor before they are rounded."""
    return wanted if options.is_summed and dtype_name(x.dtype) != "float16" else NO_GRADIENTS


def backward(
    inputs: Sequence[Any],
    early: Sequence[Any],
    cotangent: Any,
    wanted: Wanted,
    run_again: Callable[[], Sequence[Any]],
) -> list[Any]:
    """Gives each wanted gradient in its input's dtype, from the `early` ones if they are all there.
    It leaves those as they are, for another backward pass."""
    if any(want and each is None for want, each in zip(wanted, early, strict=True)):
        early, cotangent = run_again(), 1.0
    return [
        _scaled(gradient, cotangent, dtype_name(like.dtype)) if want else None
        for gradient, like, want in zip(early, inputs, wanted, strict=False)
    ]
