"""Layers for CuPy and NumPy arrays. Pass them to `nc.grad`, or call `forward` and `backward`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from normcupy import activations, norms
from normcupy._base.arguments import integer
from normcupy._frameworks import registry
from normcupy.autodiff._arrays import is_plain_array, on_device
from normcupy.autodiff._rules import transfer
from normcupy.autodiff._traced import Traced, apply, untraced
from normcupy.autodiff._transforms import vjp_without_copies
from normcupy.autodiff._trees import Layer, named_arrays

__all__ = ["GeGLU", "Gradients", "GroupNorm", "LayerNorm", "RMSNorm", "SwiGLU", "named_parameters"]


_Array = TypeVar("_Array")


class Gradients(NamedTuple):
    """What a layer's `backward` returns. None stands for a parameter that the layer lacks.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> layer = nc.nn.LayerNorm(2)
        >>> y = layer(np.array([[1, 3]], "float32"))
        >>> layer.backward(np.ones_like(y)).bias_grad
        array([1., 1.], dtype=float32)
    """

    input_grad: Any
    weight_grad: Any
    bias_grad: Any


def named_parameters(model: Any) -> dict[str, Any]:
    """Gives the float arrays of anything that `nc.grad` takes, by name. They are not copied, so
    update them in place to train or load the model. Its gradient's arrays have the same names.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> list(nc.nn.named_parameters({"blocks": [nc.nn.LayerNorm(2)], "head": np.eye(2)}))
        ['blocks.0.weight', 'blocks.0.bias', 'head']
    """
    named: dict[str, Any] = {}
    for name, array in named_arrays(model):
        if named.setdefault(name, array) is not array:
            raise ValueError(f"two arrays would both be named {name!r}; change one of their keys")
    return named


def _moved(parameter: Any, device: Any) -> Any:
    if not isinstance(parameter, Traced):
        return None if parameter is None else on_device(parameter, device)
    if str(parameter.device) == str(device):
        return parameter
    return apply(transfer(parameter.device, device), parameter)


class _Layer(Layer, ABC):
    """The layers' base class. While `training`, `forward` copies what `backward` needs."""

    _unanswered = 0  # the calls of `forward` that have had no `backward`
    _is_answered = False  # whether the latest `forward` has had a `backward`

    def __init__(self, weight: Any = None, bias: Any = None) -> None:
        self.weight, self.bias = weight, bias
        self.training = True
        self._pullback: Callable[[Any], tuple[Any, ...]] | None = None

    @abstractmethod
    def _function(self, x: Any, weight: Any, bias: Any) -> Any: ...

    @abstractmethod
    def _arguments(self) -> str:
        """Gives the constructor's arguments as text, apart from the dtype."""

    def __repr__(self) -> str:
        is_default = self.weight is None or self.weight.dtype == np.float32
        dtype = "" if is_default else f", dtype={self.weight.dtype.name!r}"
        return f"{type(self).__name__}({self._arguments()}{dtype})"

    def __call__(self, x: _Array) -> _Array:
        return self.forward(x)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pullback": None, "_unanswered": 0}

    def parameters(self) -> list[Any]:
        """The weight and the bias, where the layer has them. Update them in place to train it."""
        return [parameter for parameter in (self.weight, self.bias) if parameter is not None]

    def to(self, x: Any) -> Self:
        """Moves the parameters to the device of the array x, and returns the layer."""
        self.weight, self.bias = (_moved(each, x.device) for each in (self.weight, self.bias))
        return self

    def forward(self, x: _Array) -> _Array:
        """Gives the layer's result. The parameters move to x's device if they are elsewhere."""
        if not is_plain_array(untraced(x)):
            adapter = registry.known_adapter(type(x))
            if adapter and adapter.takes_any_array:  # `explain`'s stand-in for an array
                return self._function(x, self.weight, self.bias)
            raise TypeError(
                f"x is a {type(x).__name__}; these layers take CuPy or NumPy arrays. "
                "normcupy.torch has modules for torch, and normcupy.flax for JAX"
            )
        self.to(x)
        operands: tuple[Any, ...] = (x, self.weight, self.bias)
        self._pullback = None
        if not self.training or any(isinstance(operand, Traced) for operand in operands):
            return self._function(*operands)
        copies = (None if operand is None else operand.copy(order="K") for operand in operands)
        y, self._pullback = vjp_without_copies(self._function, *copies)
        self._unanswered, self._is_answered = self._unanswered + 1, False
        return y

    def backward(self, dy: Any) -> Gradients:
        """Gives the gradients for the latest `forward`. It raises if this call may be meant for an
        earlier one."""
        if self._pullback is None:
            raise RuntimeError("backward needs a forward first, made while layer.training is true")
        if self._is_answered and self._unanswered:
            self._pullback, self._unanswered = None, 0
            raise RuntimeError(
                "this backward may be meant for an earlier call of the layer, which keeps only its "
                "latest; use nc.grad, or `y, pullback = nc.vjp(layer, x)` for each call, and set "
                "layer.training = False for calls that need no backward"
            )
        gradients = Gradients(*self._pullback(dy))
        if not self._is_answered:
            self._unanswered, self._is_answered = self._unanswered - 1, True
        return gradients


def _dim(weight: Any) -> Any:
    return None if weight is None else weight.shape[0] if weight.ndim == 1 else weight.shape


def _filled(name: str, dim: int | tuple[int, ...], value: float, dtype: Any) -> Any:
    sizes = dim if isinstance(dim, tuple | list) else (dim,)
    return np.full([integer(name, size, minimum=0) for size in sizes], value, dtype)


class RMSNorm(_Layer):
    """`rms_norm` over the last axes, of shape `dim`. The layer starts as a scaling by 1.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> layer, x = nc.nn.RMSNorm(2, eps=0), np.array([[3, -3]], "float32")
        >>> nc.grad(lambda layer: layer(x).sum())(layer).parameters()
        [array([ 1., -1.], dtype=float32)]
    """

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

    def _arguments(self) -> str:
        return f"{_dim(self.weight)}, eps={self.eps}, weight_offset={self.weight_offset}"

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return norms.rms_norm(
            x, weight, bias, axis=self._axis, eps=self.eps, weight_offset=self.weight_offset
        )


class LayerNorm(_Layer):
    """`layer_norm` over the last axes, of shape `dim`.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.nn.LayerNorm(2, eps=0)(np.array([[1, 3]], "float32"))
        array([[-1.,  1.]], dtype=float32)
    """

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

    def _arguments(self) -> str:
        return f"{_dim(self.weight)}, eps={self.eps}, bias={self.bias is not None}"

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return norms.layer_norm(x, weight, bias, axis=self._axis, eps=self.eps)


class GroupNorm(_Layer):
    """`group_norm` with a weight and a bias for each channel.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.nn.GroupNorm(4, 16, activation="silu")(np.ones((2, 16, 8, 8), "float32")).shape
        (2, 16, 8, 8)
    """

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

    def _arguments(self) -> str:
        return (
            f"{self.num_groups}, {_dim(self.weight)}, eps={self.eps}, "
            f"activation={self.activation!r}, channel_axis={self.channel_axis}"
        )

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
    """`geglu` of a packed input.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.nn.GeGLU()(np.ones((2, 16), "float32")).shape
        (2, 8)
    """

    def __init__(self, approximate: Any = "tanh", packing: Any = "gate_up") -> None:
        super().__init__()
        self.approximate, self.packing = approximate, packing

    def _arguments(self) -> str:
        return f"approximate={self.approximate!r}, packing={self.packing!r}"

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return activations.geglu(x, approximate=self.approximate, packing=self.packing)


class SwiGLU(_Layer):
    """`swiglu` of a packed input.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.nn.SwiGLU()(np.ones((2, 16), "float32")).shape
        (2, 8)
    """

    def __init__(self, packing: Any = "gate_up") -> None:
        super().__init__()
        self.packing = packing

    def _arguments(self) -> str:
        return f"packing={self.packing!r}"

    def _function(self, x: Any, weight: Any, bias: Any) -> Any:
        return activations.swiglu(x, packing=self.packing)
