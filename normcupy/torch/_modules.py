"""Modules with the constructors, state dicts and result dtypes of torch.nn's."""

from typing import Any

import torch
from torch import SymInt, nn

from normcupy import activations, norms
from normcupy._base.arguments import trailing_axes

# Which of its norms torch's autocast runs in float32, by device. It varies with torch's version.
_WIDENED_BY_AUTOCAST = frozenset(
    (name, device)
    for name in ("rms_norm", "layer_norm", "group_norm")
    for device in ("cpu", "cuda")
    if getattr(torch.ops.aten, name).default.has_kernel_for_dispatch_key(
        getattr(torch.DispatchKey, f"Autocast{device.upper()}")
    )
)


def _result_dtype(name: str, x: torch.Tensor) -> torch.dtype:
    """What torch's function of that name would return."""
    device = "cuda" if x.is_cuda else "cpu"
    widened = torch.is_autocast_enabled(device) and (name, device) in _WIDENED_BY_AUTOCAST
    return torch.float32 if widened and x.dtype != torch.float64 else x.dtype


def _rms_forward(module: Any, input: torch.Tensor) -> Any:
    eps = module.eps
    if eps is None:
        eps = torch.finfo(torch.float64 if input.dtype == torch.float64 else torch.float32).eps
    axis = trailing_axes(input.shape, module.normalized_shape)
    dtype = _result_dtype("rms_norm", input)
    return norms.rms_norm(input, module.weight, axis=axis, eps=eps, dtype=dtype)


def _layer_forward(module: Any, input: torch.Tensor) -> Any:
    axis = trailing_axes(input.shape, module.normalized_shape)
    dtype = _result_dtype("layer_norm", input)
    return norms.layer_norm(
        input, module.weight, module.bias, axis=axis, eps=module.eps, dtype=dtype
    )


def _group_forward(module: Any, input: torch.Tensor, **options: Any) -> Any:
    options = {"weight": module.weight, "bias": module.bias, **options}
    dtype = _result_dtype("group_norm", input)
    y = norms.group_norm(input, module.num_groups, eps=module.eps, dtype=dtype, **options)
    # torch keeps a layout only for images, and its callers may count on that to take a view.
    return y if y.ndim in (4, 5) and y.stride(1) == 1 else y.contiguous()


def _gated_nested(module: nn.Module, x: Any, up: Any) -> torch.Tensor:
    """Runs a gated module on the dense tensors within nested ones."""
    given = [x] if up is None else [x, up]
    if not all(each.is_nested and each.layout == x.layout for each in given):
        raise TypeError(f"x is a nested tensor of layout {x.layout}; up must be one too")
    if x.layout == torch.strided:
        pieces = zip(*(each.unbind() for each in given), strict=True)
        return torch.nested.as_nested_tensor([module.forward(*each) for each in pieces])
    # A jagged tensor's ragged size is a symbol that stands for its offsets.
    ragged = next(
        a for a, n in enumerate(x.shape) if isinstance(n, SymInt) and n.node.is_nested_int()
    )
    if up is None and ragged == x.ndim - 1:
        raise ValueError("x's last axis is ragged; without `up` it must hold both gate and up")
    if up is not None and up.shape != x.shape:
        raise ValueError(f"up has shape {tuple(up.shape)}; it must be x's, with the same offsets")
    values = module.forward(*(each.values() for each in given))
    y = torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), ragged)
    if not x.is_contiguous():  # which chunk needs
        return y
    # Only torch's own ops hand on x's longest length, which padding and attention read.
    return torch.zeros_like(x.detach().chunk(2, -1)[0] if up is None else x) + y


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on normcupy's kernels.

    Example:
        >>> import torch, normcupy.torch
        >>> module = normcupy.torch.RMSNorm(2, eps=0)
        >>> module(torch.tensor([3.0, -3.0])).detach()
        tensor([ 1., -1.])
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) if x.is_nested else _rms_forward(self, x)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on normcupy's kernels.

    Example:
        >>> import torch, normcupy.torch
        >>> module = normcupy.torch.LayerNorm(2, eps=0)
        >>> module(torch.tensor([1.0, 5.0])).detach()
        tensor([-1.,  1.])
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) if input.is_nested else _layer_forward(self, input)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` on normcupy's kernels, with `group_norm`'s `activation` as an option.

    Example:
        >>> import torch, normcupy.torch
        >>> module = normcupy.torch.GroupNorm(1, 2, eps=0, activation="relu")
        >>> module(torch.tensor([[1.0, 5.0]])).detach()
        tensor([[0., 1.]])
    """

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.is_nested and self.activation is None:
            return super().forward(input)
        return _group_forward(self, input, activation=self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation}" if self.activation else "")


class GeGLU(nn.Module):
    """`geglu`, of one packed tensor or of the gate and up.

    Example:
        >>> import torch, normcupy.torch
        >>> module = normcupy.torch.GeGLU()
        >>> module(torch.tensor([1.0, 2.0]))  # gelu(1) * 2
        tensor([1.6824])
    """

    def __init__(self, approximate: Any = "tanh", packing: Any = "gate_up") -> None:
        super().__init__()
        self.approximate, self.packing = approximate, packing

    def forward(self, x: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        if x.is_nested:
            return _gated_nested(self, x, up)
        return activations.geglu(x, up, approximate=self.approximate, packing=self.packing)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate}, packing={self.packing}"


class SwiGLU(nn.Module):
    """`swiglu`, of one packed tensor or of the gate and up.

    Example:
        >>> import torch, normcupy.torch
        >>> module = normcupy.torch.SwiGLU()
        >>> module(torch.tensor([1.0, 2.0]))  # silu(1) * 2
        tensor([1.4621])
    """

    def __init__(self, packing: Any = "gate_up") -> None:
        super().__init__()
        self.packing = packing

    def forward(self, x: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        if x.is_nested:
            return _gated_nested(self, x, up)
        return activations.swiglu(x, up, packing=self.packing)

    def extra_repr(self) -> str:
        return f"packing={self.packing}"
