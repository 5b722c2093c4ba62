"""An op's formula in jax.numpy, for JAX to differentiate to any order."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from normcupy._base.dtypes import FLOATS, dtype_name
from normcupy._base.layout import Shape
from normcupy._formula.library import WORD_BITS, Library
from normcupy._frameworks.jax.request import Request
from normcupy._ops.base import Arrays


class JaxLibrary(Library):
    """JAX promotes numbers and integers to its arrays' dtype, so this library needs no `real`."""

    exp, log, sqrt, tanh = map(staticmethod, (jnp.exp, jnp.log, jnp.sqrt, jnp.tanh))
    sin, cos, erf = map(staticmethod, (jnp.sin, jnp.cos, jax.lax.erf))
    log1p, expm1, floor, rint = map(staticmethod, (jnp.log1p, jnp.expm1, jnp.floor, jnp.rint))

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return jnp.where(condition, a, b)

    def stop_gradient(self, x: Any) -> Any:
        return stop_gradient(x)

    def softplus(self, x: Any) -> Any:
        return jax.nn.softplus(x)

    def sigmoid(self, x: Any) -> Any:
        return jax.lax.logistic(x)

    def normal_cdf(self, x: Any) -> Any:
        return jax.lax.erfc(x * -math.sqrt(0.5)) * 0.5

    def rounded(self, x: Any, dtype: str) -> Any:
        """Rounds the value alone. A cast would round the tangents too."""
        constant = stop_gradient(x)
        return constant.astype(jax.dtypes.canonicalize_dtype(dtype)).astype(x.dtype) + (
            x - constant
        )

    def as_integer(self, x: Any, dtype: str) -> Any:
        return jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(dtype))

    def as_real(self, x: Any) -> Any:
        """Gives a weakly typed float, which takes the arithmetic's dtype."""
        return x * 1.0

    def arange(self, count: Any, like: Any) -> Any:
        return jnp.arange(count)

    def as_word(self, x: Any) -> Any:
        return jnp.uint32(x & WORD_BITS) if isinstance(x, int) else x.astype(jnp.uint32)

    def multiply_words(self, words: Any, factor: int) -> tuple[Any, Any]:
        """JAX may have no 64-bit integers, so this multiplies halves."""
        (a, b), (c, d) = (words >> 16, words & 0xFFFF), divmod(factor, 0x10000)
        middle = a * d + ((b * d) >> 16)
        carry = (b * c + (middle & 0xFFFF)) >> 16
        return a * c + (middle >> 16) + carry, words * jnp.uint32(factor)

    def broadcast_to(self, x: Any, shape: Shape, like: Any) -> Any:
        return jnp.broadcast_to(jnp.asarray(x, like.dtype), shape)

    def concatenate(self, arrays: Any, axis: int) -> Any:
        return jnp.concatenate(arrays, axis)

    def as_index(self, positions: Any) -> Any:
        return positions.astype(int)

    def take_rows(self, table: Any, index: Any) -> Any:
        return jnp.take_along_axis(table, index, 1)

    def reduce_rows(self, x: Any, name: str) -> Any:
        return getattr(jnp, name)(x, tuple(sorted(self.axes)), keepdims=True)

    def _moments(self, x: Any, eps: float, centered: bool) -> tuple[Any, Any, Any]:
        """Gives the mean, rstd and the normalised x.

        A row is first shifted and scaled by constants, which leaves the result the same function of
        x. Higher derivatives then take powers of a number near 1, not of a variance.
        """
        mean = None
        if centered:
            shift = self.row_mean(stop_gradient(x))
            rest = self.row_mean(x - shift)
            mean, x = shift + rest, x - shift - rest
        variance = self.row_mean(jnp.square(stop_gradient(x)))
        # As a factor, the NaN reaches the row's derivatives too.
        scale = jnp.where(jnp.isfinite(variance), jax.lax.rsqrt(variance + eps), jnp.nan)
        x = x * scale
        near_one = jax.lax.rsqrt(self.row_mean(x * x) + eps * scale * scale)
        return mean, scale * near_one, x * near_one

    def statistics(self, x: Any, eps: float, centered: bool) -> tuple[Any, Any]:
        return self._moments(x, eps, centered)[:2]

    def normalize(self, x: Any, eps: float, centered: bool) -> Any:
        return self._moments(x, eps, centered)[2]


def widened(request: Request, arrays: Arrays, *types: Arrays) -> dict[str, Any]:
    """Converts floats to the arithmetic's dtype for a call with operands of these types."""
    dtypes = (dtype_name(each.dtype) for side in types for each in side.values())
    real = jax.dtypes.canonicalize_dtype(request.op.arithmetic(dtypes, request.options))
    return {n: a.astype(real) if dtype_name(a.dtype) in FLOATS else a for n, a in arrays.items()}


def formula(request: Request, input_types: Arrays, result_types: Arrays, inputs: Arrays) -> Arrays:
    """Gives the call's results in their own dtypes, from `widened` inputs."""
    dtypes = {name: dtype_name(kind.dtype) for name, kind in input_types.items()}
    found = request.op.decomposed(inputs, dtypes, request.options, JaxLibrary(None), result_types)
    return {name: found[name].reshape(t.shape).astype(t.dtype) for name, t in result_types.items()}
