"""A tensor's layout and memory, and how that memory crosses to and from NumPy and CuPy."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from normcupy._base.code_builder import CodeBuilder
from normcupy._base.dtypes import NUMPY_DTYPES, dtype_name
from normcupy._base.layout import Result, Spec, alignment_of
from normcupy._frameworks.base import mixed_devices, strided_spec
from normcupy._frameworks.dlpack import views
from normcupy._ops.base import OUT_ARGUMENTS, Arrays

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are simply what its memory holds."""
    if tensor.is_neg() or tensor.is_meta or tensor.is_nested:
        return False
    try:  # Wrappers and lazy zeros have a storage at address 0, or none.
        return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or not tensor.numel()
    except RuntimeError:
        return False


def is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN and has_memory(tensor)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether one of torch.func's transforms has wrapped the tensor."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def recording_mode(tensor: torch.Tensor) -> Any:
    """Gives the mode of a tracer whose program may be differentiated later, or None. A compiler,
    whose tensors are functional, does not count, since it sees both passes at once."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # which is slow to import

    is_functional = hasattr(torch.func.debug_unwrap(tensor), "from_functional")
    return None if is_functional else get_proxy_mode()


def memory_of(tensor: torch.Tensor) -> Any:
    """Gives an object that two tensors share only if they view the same storage."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # a transform's wrapper shows none
        return tensor


def _span(tensor: torch.Tensor) -> int:
    """Bytes from the start of a non-empty tensor's first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """torch lets a storage shrink under its tensors, which is how FSDP frees a parameter."""
    # We never read the storage of a tracer's tensor, or of a subclass that wraps others.
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or tensor.is_meta or not tensor.numel():
        return
    try:
        held = len(tensor.untyped_storage())
    except RuntimeError:  # it has none
        return
    needed = tensor.storage_offset() * tensor.itemsize + _span(tensor)
    if held < needed:
        raise ValueError(
            f"{OUT_ARGUMENTS.get(name, name)} needs {needed} bytes of its storage, which has "
            f"{held}; if FSDP or offloading has freed it, restore it first"
        )


def write_storage_guards(code: CodeBuilder, tensors: Arrays) -> None:
    """Writes `check_storage` for the variables of these names, whose layouts are known by then."""
    code.bind("check_storage", check_storage)
    code.bind("storage_of", torch.Tensor.untyped_storage)
    code.bind("offset_of", torch.Tensor.storage_offset)
    for name, tensor in tensors.items():
        if tensor.numel():
            span = code.bind(f"{name}_span", _span(tensor))
            needed = f"offset_of({name}) * {tensor.itemsize} + {span}"
            code.add(f"if len(storage_of({name})) < {needed}: check_storage('{name}', {name})")


def spec_of(name: str, tensor: torch.Tensor) -> Spec:
    """Describes a dense tensor. The sizes are symbolic if the tensor's are."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one")
    return Spec(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype))


def spec_with_alignment(name: str, tensor: torch.Tensor) -> Spec:
    return spec_of(name, tensor)._replace(alignment=alignment_of(tensor.data_ptr()))


def check_devices(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.device != tensors["x"].device:
            raise mixed_devices(name, str(tensor.device), str(tensors["x"].device))


def empty(result: Result, device: Any) -> torch.Tensor:
    dtype = getattr(torch, result.dtype)
    return torch.empty_strided(result.shape, result.spec().strides, dtype=dtype, device=device)


def current_stream(ordinal: int) -> int:
    return torch.cuda.current_stream(ordinal).cuda_stream


def view(name: str, tensor: torch.Tensor) -> Any:
    """Views a tensor's memory as a NumPy or CuPy array. `has_memory(tensor)` must hold."""
    # A CPU tensor's __dlpack_device__ asks CUDA whether it is pinned, which a forked child cannot.
    if tensor.is_cpu:
        return views.view(name, tensor.detach(), device=views.HOST)
    stream = current_stream(tensor.device.index) if tensor.is_cuda else None
    return views.view(name, tensor.detach(), stream=stream)


def from_view(name: str, array: Any) -> torch.Tensor:
    """Converts a NumPy or CuPy array to a tensor. An input may be copied; an output never is."""
    dtype, on_host = dtype_name(array.dtype), isinstance(array, np.ndarray)
    if dtype not in NUMPY_DTYPES:
        raise TypeError(f"{name} has dtype {dtype}; it must be a float array")
    if on_host and name not in OUT_ARGUMENTS.values():
        array = np.require(array, requirements=["ALIGNED", "WRITEABLE"])  # as all tensors are
    # Refuses strides that are not whole elements, which DLPack would round.
    strided_spec(name, array, array.ctypes.data if on_host else array.data.ptr)
    if not array.size:
        array = array.copy()  # a copy's strides are never negative
    # torch cannot express negative strides, so it gets such axes reversed and turns them back.
    if backwards := [axis for axis, stride in enumerate(array.strides) if stride < 0]:
        if name in OUT_ARGUMENTS.values():
            raise ValueError(f"{name} has negative strides; with a torch x, pass a torch {name}")
        array = array[tuple(slice(None, None, -1 if n < 0 else 1) for n in array.strides)]
    carried = array.view(f"i{array.itemsize}") if on_host else array
    tensor = from_dlpack(views.on_plain_device(carried)).view(getattr(torch, dtype))
    return tensor.flip(backwards) if backwards else tensor
