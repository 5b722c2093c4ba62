"""Layers with `forward` and `backward`, for training on CuPy or NumPy arrays with no framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from normcupy import activations, norms
from normcupy._arguments import integer
from normcupy.autodiff import vjp
from normcupy.autodiff._arrays import array_module, is_plain_array
from normcupy.autodiff._traced import Traced, untraced

__all__ = ["GeGLU", "Gradients", "GroupNorm", "LayerNorm", "RMSNorm", "SwiGLU"]


class Gradients(NamedTuple):
    """None stands for a parameter that the layer lacks."""

    input_grad: Any
    weight_grad: Any
    bias_grad: Any


def _on_device_of(x: Any, parameter: Any) -> Any:
    if parameter is None or isinstance(parameter, Traced):
        return parameter
    xp = array_module(x)
    if xp is np:
        return parameter if array_module(parameter) is np else parameter.get()
    with x.device:
        return xp.asarray(parameter)


class _Layer(ABC):
    """While `training`, `forward` keeps its own copy of what `backward` needs."""

    def __init__(self, weight: Any = None, bias: Any = None) -> None:
        self.weight, self.bias = weight, bias
        self.training = True
        self._pullback: Callable[[Any], tuple[Any, ...]] | None = None

    @abstractmethod
    def _function(self, x: Any, weight: Any, bias: Any) -> Any: ...

    def __call__(self, x: Any) -> Any:
        return self.forward(x)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pullback": None}

    def forward(self, x: Any) -> Any:
        if not is_plain_array(untraced(x)):
            raise TypeError(
                f"x is a {type(x).__name__}; these layers take CuPy or NumPy arrays. "
                "normcupy.torch has modules for torch"
            )
        self.weight, self.bias = (_on_device_of(untraced(x), p) for p in (self.weight, self.bias))
        operands = (x, self.weight, self.bias)
        self._pullback = None
        if not self.training or any(isinstance(operand, Traced) for operand in operands):
            return self._function(*operands)
        copies = (None if operand is None else operand.copy(order="K") for operand in operands)
        y, self._pullback = vjp(self._function, *copies)
        return y

    def backward(self, dy: Any) -> Gradients:
        """The gradients for the latest `forward`."""
        if self._pullback is None:
            raise RuntimeError("backward needs a forward first, made while layer.training is true")
        return Gradients(*self._pullback(dy))


def _filled(name: str, dim: int | tuple[int, ...], value: float, dtype: Any) -> Any:
    sizes = dim if isinstance(dim, tuple | list) else (dim,)
    return np.full([integer(name, size, minimum=0) for size in sizes], value, dtype)


class RMSNorm(_Layer):
    """`rms_norm` over the last axes, of shape `dim`. The layer starts as a scaling by 1."""

    def __init__(
        self,
        dim: int | tuple[int, ...],
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(_filled("dim", dim, 1 - weight_offset, dtype))
        self.eps, self.weight_offset = eps, weight_offset
        self._axis = tuple(range(-self.weight.ndim, 0))

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return norms.rms_norm(
            x, weight, bias, axis=self._axis, eps=self.eps, weight_offset=self.weight_offset
        )


class LayerNorm(_Layer):
    """`layer_norm` over the last axes, of shape `dim`."""

    def __init__(
        self,
        dim: int | tuple[int, ...],
        eps: float = 1e-5,
        *,
        bias: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        weight = _filled("dim", dim, 1, dtype)
        super().__init__(weight, np.zeros_like(weight) if bias else None)
        self.eps = eps
        self._axis = tuple(range(-weight.ndim, 0))

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return norms.layer_norm(x, weight, bias, axis=self._axis, eps=self.eps)


class GroupNorm(_Layer):
    """`group_norm` with a weight and a bias for each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        *,
        activation: Any = None,
        channel_axis: int = 1,
        dtype: Any = np.float32,
    ) -> None:
        weight = _filled("num_channels", num_channels, 1, dtype)
        if num_channels % integer("num_groups", num_groups, minimum=1):
            raise ValueError(
                f"num_groups is {num_groups}; it must divide the {num_channels} channels"
            )
        super().__init__(weight, np.zeros_like(weight))
        self.num_groups, self.eps = num_groups, eps
        self.activation, self.channel_axis = activation, channel_axis

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return norms.group_norm(
            x,
            self.num_groups,
            weight,
            bias,
            eps=self.eps,
            activation=self.activation,
            channel_axis=self.channel_axis,
        )


class GeGLU(_Layer):
    """`geglu` of a packed input."""

    def __init__(self, approximate: Any = "tanh", packing: Any = "gate_up") -> None:
        super().__init__()
        self.approximate, self.packing = approximate, packing

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return activations.geglu(x, approximate=self.approximate, packing=self.packing)


class SwiGLU(_Layer):
    """`swiglu` of a packed input."""

    def __init__(self, packing: Any = "gate_up") -> None:
        super().__init__()
        self.packing = packing

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return activations.swiglu(x, packing=self.packing)
