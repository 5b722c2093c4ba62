"""An op's formula in torch's own ops, which torch can differentiate in any mode, to any order."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normcupy._base.dtypes import arithmetic_dtype, dtype_name
from normcupy._base.layout import Result, Shape
from normcupy._formula.library import WORD_BITS, Library
from normcupy._frameworks.torch import storage
from normcupy._ops.base import Arrays, Op


def _constant(x: Tensor) -> Tensor:
    """Gives x with no derivative. From torch 2.16, `make_fx` records `detach` as an alias, which
    passes gradients on. There x also goes through integers, which have no derivative."""
    x = x.detach()
    decomposed = getattr(storage.recording_mode(x), "decomposition_table", ())
    if x.is_floating_point() and torch.ops.aten.detach.default in decomposed:
        return x.view(getattr(torch, f"int{8 * x.itemsize}")).view(x.dtype)
    return x


def _change(x: Tensor) -> Tensor:
    """Gives zero, with x's derivatives."""
    return x - _constant(x)


class TorchLibrary(Library):
    """This library avoids torch's fused norms, some of whose higher derivatives are wrong."""

    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    sqrt = staticmethod(torch.sqrt)
    tanh = staticmethod(torch.tanh)
    sigmoid = staticmethod(torch.sigmoid)
    sin = staticmethod(torch.sin)
    cos = staticmethod(torch.cos)
    erf = staticmethod(torch.erf)
    log1p = staticmethod(torch.log1p)
    expm1 = staticmethod(torch.expm1)
    floor = staticmethod(torch.floor)
    rint = staticmethod(torch.round)

    def where(self, condition: Any, a: Any, b: Any) -> Tensor:
        # Plain numbers were compared. Both branches must still broadcast into the result's shape.
        if isinstance(condition, bool):
            condition = (a if isinstance(a, Tensor) else b).new_full(
                (), condition, dtype=torch.bool
            )

        def as_tensor(value: Any) -> Tensor:  # torch would give two numbers its default dtype
            if isinstance(value, Tensor):
                return value
            held = value * math.inf if abs(value) > torch.finfo(self.real).max else value
            return torch.full((), held, dtype=self.real, device=condition.device)

        return torch.where(condition, as_tensor(a), as_tensor(b))

    def stop_gradient(self, x: Tensor) -> Tensor:
        return _constant(x)

    def softplus(self, x: Tensor) -> Tensor:
        # Beyond 40 it equals x, even in float64.
        return torch.nn.functional.softplus(x, threshold=40)

    def normal_cdf(self, x: Tensor) -> Tensor:
        return torch.erfc(x * -math.sqrt(0.5)) * 0.5

    def rounded(self, x: Tensor, dtype: str) -> Tensor:
        """Rounds the value alone. A cast would round the derivatives too."""
        if getattr(torch, dtype) == x.dtype:
            return x
        exact = _constant(x)
        error = exact.to(getattr(torch, dtype)).to(x.dtype) - exact
        return x + self.where(exact.isinf(), 0.0, error)

    def as_integer(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype)) if isinstance(x, Tensor) else x

    def as_real(self, x: Tensor) -> Tensor:
        return x.to(self.real)

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def as_word(self, x: Any) -> Any:
        return (x.long() if isinstance(x, Tensor) else int(x)) & WORD_BITS

    def sum_to(self, x: Any, shape: Shape, like: Tensor) -> Tensor:
        return self.broadcast_to(x, self.shape, like).sum_to_size(shape)

    def concatenate(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat([*arrays], axis)

    def broadcast_to(self, x: Any, shape: Shape, like: Tensor) -> Tensor:
        return x.expand(shape) if isinstance(x, Tensor) else like.new_full(shape, x)

    def as_index(self, positions: Tensor) -> Tensor:
        return positions.long()

    def take_rows(self, table: Tensor, index: Tensor) -> Tensor:
        return table.gather(1, index.expand(-1, -1, table.shape[2]))

    def add_rows(self, terms: Tensor, index: Tensor, shape: Shape) -> Tensor:
        return terms.new_zeros(shape).scatter_add(1, index.expand(terms.shape), terms)

    def reduce_rows(self, x: Tensor, name: str) -> Tensor:
        return getattr(x, name)(sorted(self.axes), keepdim=True)

    def statistics(self, x: Tensor, eps: float, centered: bool) -> tuple[Tensor | None, Tensor]:
        """Gives the mean and rstd, which have derivatives only in a backward pass."""
        found = self._constant_statistics(x, eps, centered)
        return self.differentiable_statistics(x, *found) if self.is_backward else found

    def _constant_statistics(self, x: Tensor, eps: float, centered: bool) -> tuple[Any, Tensor]:
        x, mean = _constant(x), None
        if centered:
            mean = self.row_mean(x)
            mean = mean + self.row_mean(x - mean)  # so that a constant row centres to zero
            x = x - mean
        variance = self.row_mean(x * x)
        return mean, self.where(variance.isfinite(), (variance + eps).rsqrt(), math.nan)

    def differentiable_statistics(
        self, x: Tensor, mean: Tensor | None, rstd: Tensor
    ) -> tuple[Any, Tensor]:
        """Gives x's statistics the derivatives that they have as functions of x.

        This needs no eps, which rstd holds. It takes the root of a value near 1, since the high
        powers of the variance in a root's derivatives would leave float32's range.
        """
        rstd = _constant(rstd)
        if mean is not None:
            mean = _constant(mean)
            mean = mean + _change(self.row_mean(x - mean))
            x = x - mean
        x_hat = x * rstd
        return mean, rstd * (1 + _change(self.row_mean(x_hat * x_hat))).rsqrt()

    def normalize(self, x: Tensor, eps: float, centered: bool) -> Tensor:
        mean, rstd = self.differentiable_statistics(x, *self._constant_statistics(x, eps, centered))
        return (x - mean if centered else x) * rstd


def widened(
    inputs: Arrays, results: Mapping[str, Result], least: str = "float32"
) -> tuple[Arrays, dict[str, str], torch.dtype]:
    """Gives the inputs in the arithmetic's dtype, the dtypes that they had, and that dtype."""
    dtypes = {name: dtype_name(tensor.dtype) for name, tensor in inputs.items()}
    present = (*dtypes.values(), *(each.dtype for each in results.values()))
    real = getattr(torch, arithmetic_dtype(least, *present))
    wide = {name: t.to(real) if t.is_floating_point() else t for name, t in inputs.items()}
    return wide, dtypes, real


def stored(values: Tensor, result: Result) -> Tensor:
    """Gives the values the shape, dtype and layout that a kernel would."""
    if values.ndim != len(result.shape):
        values = values.reshape(result.shape)
    tensor, order = values.to(getattr(torch, result.dtype)), result.order
    if order is None or list(order) == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([*map(order.index, sorted(order))])


def call(op: Op, inputs: Arrays, options: Any, results: Mapping[str, Result]) -> dict[str, Tensor]:
    wide, dtypes, real = widened(inputs, results, op.arithmetic((), options))
    found = op.decomposed(wide, dtypes, options, TorchLibrary(real), results)
    return {name: stored(found[name], result) for name, result in results.items()}


def vjp(
    function: Callable[[Arrays], Arrays], inputs: Arrays, cotangents: Arrays, needed: Sequence[str]
) -> Arrays:
    """Gives gradients by name, from inside a backward pass. They can be differentiated in turn."""
    if not cotangents:
        return {}

    def results(varied: Arrays) -> list[Tensor]:
        found = function({**inputs, **varied})
        return [found[name] for name in cotangents]

    # Each gets a view of its own, since one input may be another, or be computed from it.
    with torch.enable_grad():
        varied = {name: inputs[name].view_as(inputs[name]) for name in needed}
    if any(map(storage.is_transformed, (*inputs.values(), *varied.values(), *cotangents.values()))):
        return torch.func.vjp(results, varied)[1]([*cotangents.values()])[0]

    # torch.func would refuse to run under hooks on saved tensors, such as checkpointing's.
    with torch.enable_grad():
        pairs = zip(results(varied), cotangents.values(), strict=True)
    reached = [pair for pair in pairs if pair[0].requires_grad]
    if not reached:
        return {}
    outputs, seeds = zip(*reached, strict=True)
    gradients = torch.autograd.grad(
        outputs, [*varied.values()], seeds, create_graph=torch.is_grad_enabled(), allow_unused=True
    )
    return dict(zip(varied, gradients, strict=True))
