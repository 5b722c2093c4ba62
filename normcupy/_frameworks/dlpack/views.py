"""Views of one framework's memory as another's array, with no copy."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES
from normcupy._cuda import driver, streams
from normcupy._frameworks.base import not_writable
from normcupy._frameworks.dlpack import abi

HOST = (abi.CPU, 0)
_NO_ORDER = -1  # passed in place of a consumer's stream, to ask for no synchronisation
# DLDataTypeCodes that NumPy refuses, and for FP8 CuPy too. They cross as unsigned integers.
_AS_INTEGERS = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
    14: "float8_e8m0fnu",
}


class _Export:
    """Wraps a producer, to read its capsule's flags and to relabel a device or dtype that the
    consumer would refuse. Given the producer's stream, it orders the two streams itself, since
    producers fail during a graph capture."""

    def __init__(self, producer: Any, device: tuple[int, int], stream: int | None = None) -> None:
        self._producer, self._device, self._stream = producer, device, stream
        self.dtype: str | None = None
        self.writable = self.has_address = True

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **request: Any) -> Any:
        if self._stream is not None and request.get("stream") is not None:
            streams.borrow(self._device[1], request["stream"], self._stream)
            request["stream"] = _NO_ORDER
        elif request.get("stream") == streams.PER_THREAD:
            # torch refuses the per-thread stream, which waits for the legacy one anyway.
            request["stream"] = streams.LEGACY
        try:
            capsule = self._producer.__dlpack__(**request)
        except TypeError:  # a producer from before DLPack 1.0
            stream = {} if request.get("stream") is None else {"stream": request["stream"]}
            capsule = self._producer.__dlpack__(**stream)
        name = abi.capsule_name(capsule)
        if name == abi.VERSIONED_CAPSULE:
            managed = abi.VersionedTensor.from_address(abi.capsule_pointer(capsule, name))
            tensor, self.writable = managed.tensor, not managed.flags & abi.READ_ONLY_OR_COPIED
        else:
            tensor = abi.Tensor.from_address(abi.capsule_pointer(capsule, name))
        self.has_address = bool(tensor.data)
        if tensor.device[0] in (abi.PINNED, abi.MANAGED):
            tensor.device[:] = self._device
        if tensor.code in _AS_INTEGERS and (self._device == HOST or tensor.bits == 8):
            self.dtype, tensor.code = _AS_INTEGERS[tensor.code], abi.UNSIGNED
        if (tensor.code, tensor.bits, tensor.lanes) == (abi.E2M1, 4, 2):  # two in a byte
            tensor.code, tensor.bits, tensor.lanes = abi.UNSIGNED, 8, 1
        return capsule


def on_plain_device(array: Any) -> Any:
    """Exports a NumPy or CuPy array as plain CPU or GPU memory, even if it is pinned or managed,
    since torch refuses those two kinds."""
    if isinstance(array, np.ndarray):
        return _Export(array, HOST)
    return _Export(array, (abi.CUDA, array.device.id), streams.cupys_stream(array.device.id))


def _interface_view(name: str, producer: Any, writing: bool) -> Any:
    """Views an array that has only `__cuda_array_interface__`."""
    interface = producer.__cuda_array_interface__
    if writing and interface["data"][1]:
        raise not_writable(name, "read-only")
    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which would be ignored; fill it first")
    # Given the stream, CuPy would make the host wait for it.
    owner = SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, array=producer)
    cupy = driver.import_cupy()
    address = interface["data"][0]
    ordinal = cupy.cuda.runtime.pointerGetAttributes(address).device if address else None
    with cupy.cuda.Device(ordinal) as device:  # CuPy would copy it to the current device.
        if interface.get("stream") is not None:
            streams.borrow(device.id, streams.cupys_stream(device.id), interface["stream"])
        return cupy.asarray(owner)


def view(
    name: str,
    producer: Any,
    writing: bool = False,
    device: tuple[int, int] | None = None,
    stream: int | None = None,
) -> Any:
    """Views the producer's memory as a NumPy array, or a CuPy array ready on CuPy's current stream.

    The producer is asked for its device unless that is given. `stream` is its own, if known.
    """
    if not hasattr(producer, "__dlpack__"):
        return _interface_view(name, producer, writing)
    device_type, ordinal = device or producer.__dlpack_device__()
    if device_type in (abi.CPU, abi.PINNED):
        array = np.from_dlpack(export := _Export(producer, HOST))
        if export.dtype:
            array = array.view(NUMPY_DTYPES[export.dtype])
    elif device_type in (abi.CUDA, abi.MANAGED):
        cupy = driver.import_cupy()
        with cupy.cuda.Device(ordinal):
            array = cupy.from_dlpack(export := _Export(producer, (device_type, ordinal), stream))
    else:
        raise ValueError(f"{name} is on DLPack device {device_type!r}; use the CPU or a CUDA GPU")
    if array.size and not export.has_address:
        raise ValueError(f"{name} has no memory; if it has been freed, restore it first")
    if writing and not export.writable:
        raise not_writable(name, "read-only, or exported as a copy")
    if writing and isinstance(array, np.ndarray) and not array.flags.writeable:
        raise not_writable(name, "read-only to NumPy, since it comes by DLPack from before 1.0")
    return array
