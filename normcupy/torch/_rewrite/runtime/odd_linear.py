"""A linear layer whose number of outputs 8 does not divide, on cuBLAS's fast kernels.

Those need each row to start at a multiple of 16 bytes, and are several times as fast as the rest.
Padding the result would change its strides, or take a copy of it. But in a row-major matrix, every
eighth row is misaligned alike. So the rows fall into eight groups, each with a *window* of columns
that is aligned. Each window starts a `step` after the last group's, so one batched product serves
all. Small products serve the columns at the two edges, and the last few rows.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normcupy._frameworks.torch import private, storage
from normcupy._frameworks.torch.products import add_product, product

GROUPS = 8
# With fewer rows or outputs, the added launches and passes over the weight cost more than is saved.
FEWEST_ROWS, FEWEST_OUTPUTS = 2048, 8192
_DEVICES, _DTYPES = ("cuda",), {torch.float16, torch.bfloat16}


def _grouped(matrix: Tensor, step: int = 0, length: int | None = None) -> Tensor:
    """Views each group's window in a row-major matrix, without the rows that are left over."""
    rows, width = matrix.shape
    shape = GROUPS, rows // GROUPS, length or width
    return matrix.as_strided(shape, (width + step, GROUPS * width, 1))


class _Windows:
    def __init__(self, rows: int, outputs: int) -> None:
        self.step = -outputs % GROUPS
        self.last_start = (GROUPS - 1) * self.step
        self.length = (outputs - self.last_start) // GROUPS * GROUPS
        self.edges = slice(self.last_start), slice(self.length, None)
        self.grouped, self.left_over = (
            slice(rows - rows % GROUPS),
            slice(rows - rows % GROUPS, None),
        )

    def of_result(self, y: Tensor) -> Tensor:
        return _grouped(y, self.step, self.length)

    def of_parameter(self, parameter: Tensor) -> Tensor:
        """Views each group's outputs in a weight or a bias, on the last axis."""
        return parameter.unfold(0, self.length, self.step)[:GROUPS]

    def outside(self, y: Tensor) -> Tensor:
        """Copies the edges of the grouped rows, with zeros where a row's window covers them."""
        edges = torch.cat([y[self.grouped, edge] for edge in self.edges], 1)
        _grouped(edges, self.step, self.last_start).zero_()
        return edges


def _result(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    windows = _Windows(*y.shape)
    operands = _grouped(x), windows.of_parameter(weight)
    if bias is None:
        torch.bmm(*operands, out=windows.of_result(y))
    else:
        torch.baddbmm(windows.of_parameter(bias)[:, None], *operands, out=windows.of_result(y))
    for edge in windows.edges:
        y[:, edge] = functional.linear(x, weight[edge], None if bias is None else bias[edge])
    y[windows.left_over] = functional.linear(x[windows.left_over], weight, bias)


def _input_gradient(dy: Tensor, edges: Tensor, weight: Tensor, windows: _Windows) -> Tensor:
    """Adds the edges' part to the windows' in float32, since the two may cancel."""
    dx = dy.new_empty(len(dy), weight.shape[1])
    inside = product(windows.of_result(dy), windows.of_parameter(weight).mT, torch.float32)
    outside = product(edges, torch.cat([weight[edge] for edge in windows.edges]), torch.float32)
    torch.add(inside, _grouped(outside), out=_grouped(dx))
    torch.mm(dy[windows.left_over], weight, out=dx[windows.left_over])
    return dx


def _weight_gradient(dy: Tensor, edges: Tensor, x: Tensor, windows: _Windows) -> Tensor:
    """Sums the groups' parts in float32, as torch's one product does."""
    if len(x) < 2 * FEWEST_ROWS:  # Each part costs a pass over the sum.
        return dy.T @ x
    total = x.new_zeros(dy.shape[1], x.shape[1], dtype=torch.float32)
    for edge, columns in zip(
        windows.edges, edges.tensor_split([windows.last_start], 1), strict=True
    ):
        add_product(total[edge], columns.T, x[windows.grouped])
    for own, columns, rows in zip(
        windows.of_parameter(total), windows.of_result(dy), _grouped(x), strict=True
    ):
        add_product(own.T, columns.T, rows)
    if len(x) % GROUPS:
        add_product(total, dy[windows.left_over].T, x[windows.left_over])
    return total


def _gradients(dy: Tensor, x: Tensor | None, weight: Tensor | None) -> tuple[Any, Any]:
    """Gives the input's gradient if there is a weight, and the weight's if there is an input."""
    saved = [each for each in (x, weight) if each is not None]
    if torch.is_grad_enabled() or not saved or not _are_plain([dy, *saved]):
        return None if weight is None else dy @ weight, None if x is None else dy.T @ x
    with torch.autocast(dy.device.type, enabled=False):
        edges = (windows := _Windows(*dy.shape)).outside(dy := dy.contiguous())
        dx = None if weight is None else _input_gradient(dy, edges, weight, windows)
        return dx, None if x is None else _weight_gradient(dy, edges, x, windows)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    """The `uncast` weight takes a float32 gradient as it is, which saves autocast's two casts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, uncast: Tensor) -> Tensor:
        needs_x, needs_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        y = x.new_empty(*x.shape[:-1], len(weight))  # Autograd would restrict updates of a view.
        _result(_rows(x), weight, bias, _rows(y))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (x, weight), rows = ctx.saved_tensors, _rows(dy)
        dx, dweight = _gradients(rows, None if x is None else _rows(x), weight)
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return None if dx is None else dx.reshape(*dy.shape[:-1], -1), None, dbias, dweight


def _are_plain(tensors: list[Tensor]) -> bool:
    is_seen = private.is_intercepted() or torch.overrides.has_torch_function(tensors)
    return not is_seen and all(map(storage.is_plain, tensors))


def has_odd_shape(outputs: int, inputs: int) -> bool:
    return outputs >= FEWEST_OUTPUTS and outputs % GROUPS > 0 and inputs % GROUPS == 0


def _dtype_for_windows(x: Any, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """Gives the dtype that the product takes, or None if torch should make it."""
    given = [x, weight] if bias is None else [x, weight, bias]
    # Both passes of a checkpoint must save the same tensors, though only one may be intercepted.
    if not private.PRESENT or private.saved_tensor_hooks() or not _are_plain(given):
        return None
    # A tracer would record this test of the sizes, so it comes only now.
    if math.prod(x.shape[:-1]) < FEWEST_ROWS:
        return None
    kind = x.device.type
    if kind not in _DEVICES or not all(e.device == x.device and e.is_contiguous() for e in given):
        return None
    fits = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    dtypes = {each.dtype for each in given}
    if torch.is_autocast_enabled(kind) and dtypes <= {*_DTYPES, torch.float32}:
        dtypes = {torch.get_autocast_dtype(kind)}
    is_served = fits and x.numel() and has_odd_shape(*weight.shape) and dtypes < _DTYPES
    return dtypes.pop() if is_served else None


def odd_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Does what `F.linear` does, and calls it unless windows are faster."""
    if not (dtype := _dtype_for_windows(input, weight, bias)):
        return functional.linear(input, weight, bias)
    bias = None if bias is None else bias.to(dtype)
    return _Linear.apply(input.to(dtype), weight.to(dtype), bias, weight)
