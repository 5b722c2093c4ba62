"""Runs ops on torch tensors that have memory of their own, with no regard to autograd."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from normcupy._cuda import driver
from normcupy._dtypes import NUMPY_DTYPES, dtype_name
from normcupy._frameworks import dlpack, numpy
from normcupy._frameworks.base import mixed_devices
from normcupy._frameworks.gpu import GpuRunner
from normcupy._layout import Result, Spec, alignment_of
from normcupy._ops.base import OUT_ARGUMENTS, Arrays, Op, Specs
from normcupy._straight_line import StraightLine, listed

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


def _has_memory(tensor: torch.Tensor) -> bool:
    """Whether its values are simply what its memory holds."""
    return torch._C._has_storage(tensor) and not (
        tensor.is_neg() or tensor._is_zerotensor() or tensor.is_meta or tensor.is_nested
    )


def is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN and _has_memory(tensor)


def spec_of(name: str, tensor: torch.Tensor) -> Spec:
    """Sizes are symbolic if the tensor's are."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one")
    return Spec(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype))


def placed_spec(name: str, tensor: torch.Tensor) -> Spec:
    return spec_of(name, tensor)._replace(alignment=alignment_of(tensor.data_ptr()))


def check_devices(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.device != tensors["x"].device:
            raise mixed_devices(name, str(tensor.device), str(tensors["x"].device))


def empty(result: Result, device: Any) -> torch.Tensor:
    dtype = getattr(torch, result.dtype)
    return torch.empty_strided(result.shape, result.spec().strides, dtype=dtype, device=device)


def view(name: str, tensor: torch.Tensor) -> Any:
    """The tensor's memory as a NumPy or CuPy array."""
    spec_of(name, tensor)  # for its refusal of what DLPack cannot carry
    return dlpack.view(name, tensor.detach())


def _empty_on(ordinal: int) -> Callable[..., torch.Tensor]:
    """empty(shape, strides, dtype). torch.compile's own allocator costs half of the public one."""
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if quick and driver.device_count() == 1:
        return quick
    device = torch.device("cuda", ordinal)
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def guards_type() -> Any:
    """It is private to torch, so it may go."""
    return getattr(torch._C._dynamo.guards, "TensorGuards", None)


def _traits(tensor: Any) -> Any:
    if not (isinstance(tensor, torch.Tensor) and _has_memory(tensor)):
        return None
    return type(tensor), spec_of("", tensor), tensor.device, tensor.requires_grad


def _matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Tests that others have these tensors' traits. torch's guards do so in one C call."""
    if guards := guards_type():
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    expected = [*map(_traits, tensors)]
    return lambda *others: [*map(_traits, others)] == expected


class Runner(GpuRunner):
    address = staticmethod(torch.Tensor.data_ptr)
    stream = staticmethod(getattr(torch._C, "_cuda_getCurrentRawStream", None))  # type: ignore[arg-type]

    def write_tests(self, code: StraightLine, arrays: Arrays) -> None:
        code.require(f"{code.bind('matches', _matcher(*arrays.values()))}{listed(arrays)}")
        self.write_addresses(code, arrays)

    def write_addresses(self, code: StraightLine, names: Iterable[str]) -> None:
        dlpack.write_addresses(code, torch.Tensor, names)

    def write_work(
        self,
        code: StraightLine,
        op: Op,
        specs: Specs,
        fresh: Mapping[str, Result],
        options: Any,
        device: str,
    ) -> None:
        if device.startswith("cuda"):
            return super().write_work(code, op, specs, fresh, options, device)
        if device != "cpu":
            raise ValueError(f"x is on {device}; use the CPU or a CUDA GPU")

        def fill(*tensors: torch.Tensor) -> None:
            views = {name: view(name, t) for name, t in zip(specs, tensors, strict=True)}
            numpy.fill(op, views, fresh, options)

        for name, result in fresh.items():
            code.add(f"{name} = {code.bind(f'allocate_{name}', partial(empty, result, device))}()")
        code.add(f"{code.bind('fill', fill)}{listed(specs)}")

    def spec(self, name: str, array: Any) -> Spec:
        return placed_spec(name, array)

    def device_name(self, array: Any) -> str:
        return str(array.device)

    def allocator(self, result: Result, ordinal: int) -> Callable[[], Any]:
        dtype = getattr(torch, result.dtype)
        return partial(_empty_on(ordinal), result.shape, result.spec().strides, dtype)


def from_view(name: str, array: Any) -> torch.Tensor:
    """A tensor over the memory of a NumPy or CuPy array."""
    dtype = dtype_name(array.dtype)
    if dtype not in NUMPY_DTYPES:
        raise TypeError(f"{name} has dtype {dtype}; it must be a float array")
    if any(stride < 0 for stride in array.strides):  # which torch cannot express
        if name in OUT_ARGUMENTS.values():
            raise ValueError(f"{name} has negative strides; with a torch x, pass a torch {name}")
        array = array.copy()
    if isinstance(array, np.ndarray):
        array = np.require(array, requirements="W").view(f"i{array.itemsize}")
        return from_dlpack(array).view(getattr(torch, dtype))
    return from_dlpack(array)
