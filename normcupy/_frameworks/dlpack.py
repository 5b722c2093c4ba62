"""Any producer of DLPack, as a NumPy or CuPy view of its memory."""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from normcupy._cuda import driver
from normcupy._dtypes import NUMPY_DTYPES
from normcupy._frameworks.base import Adapter, Outs, not_writable
from normcupy._frameworks.dispatch import call_mixed
from normcupy._ops.base import Names, Op
from normcupy._straight_line import StraightLine

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
CPU = (_CPU, 0)
_UNSIGNED = 1
_AS_INTEGERS = {4: "bfloat16", 10: "float8_e4m3fn", 12: "float8_e5m2"}  # NumPy refuses these
_MAJOR_VERSION = 1
_VERSIONED = b"dltensor_versioned"
_READ_ONLY_OR_COPIED = 0b11


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("older", ctypes.c_void_p),
        ("managed_tensor_functions", ctypes.c_void_p * 3),
        # (object, _Tensor*), owning nothing. A failure raises, so its status need not be read.
        ("describe", ctypes.PYFUNCTYPE(None)),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _describer(kind: Any) -> Any:
    table = _capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    api = _ExchangeApi.from_address(table)
    while api.version[0] != _MAJOR_VERSION and api.older:
        api = _ExchangeApi.from_address(api.older)
    if api.version[0] != _MAJOR_VERSION or not api.describe:
        raise ImportError(f"{kind.__name__} lacks DLPack {_MAJOR_VERSION}'s C exchange API")
    return api.describe


def _blank_description() -> tuple[Any, memoryview]:
    memory = ctypes.create_string_buffer(ctypes.sizeof(_Tensor))
    return ctypes.byref(memory), memoryview(memory).cast("B").cast("Q")


def write_addresses(code: StraightLine, kind: type, names: Iterable[str]) -> None:
    """Sets `<name>_at` to the address of each named array of this type, through the C exchange
    API. That costs a fraction of what `__dlpack__` does, and orders no streams."""
    code.bind("describe", _describer(kind))
    code.bind("pointer", ctypes.c_void_p.from_param)
    data = f"words[{_Tensor.data.offset // 8}]"
    byte_offset = f"words[{_Tensor.byte_offset.offset // 8}]"
    with code.borrowing("description, words", _blank_description):
        for name in names:
            code.add(f"describe(pointer(id({name})), description)")
            code.add(f"{name}_at = {data} + {byte_offset}")


class _Export:
    """Stands between a producer and a consumer, to see and amend the capsule on its way."""

    def __init__(self, producer: Any, device: tuple[int, int]) -> None:
        self._producer, self._device = producer, device
        self.dtype: str | None = None
        self.writable = self.has_address = True

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **request: Any) -> Any:
        try:
            capsule = self._producer.__dlpack__(**request)
        except TypeError:  # a producer from before DLPack 1.0
            stream = {} if request.get("stream") is None else {"stream": request["stream"]}
            capsule = self._producer.__dlpack__(**stream)
        name = _capsule_name(capsule)
        if name == _VERSIONED:
            managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
            tensor, self.writable = managed.tensor, not managed.flags & _READ_ONLY_OR_COPIED
        else:
            tensor = _Tensor.from_address(_capsule_pointer(capsule, name))
        self.has_address = bool(tensor.data)
        if tensor.device[0] in (_PINNED, _MANAGED):
            tensor.device[:] = self._device
        if tensor.code in _AS_INTEGERS and (self._device == CPU or tensor.bits == 8):
            self.dtype, tensor.code = _AS_INTEGERS[tensor.code], _UNSIGNED
        return capsule


def on_plain_device(array: Any) -> Any:
    """A producer of a NumPy or CuPy array's memory that calls it the CPU's or a GPU's, even if it
    is pinned or managed. torch refuses those two kinds."""
    return _Export(array, CPU if isinstance(array, np.ndarray) else (_CUDA, array.device.id))


def view(
    name: str, producer: Any, writing: bool = False, device: tuple[int, int] | None = None
) -> Any:
    """The producer's memory as a NumPy array, or as a CuPy array ready on CuPy's current stream.

    The producer is asked for its device unless that is given.
    """
    device_type, ordinal = device or producer.__dlpack_device__()
    if device_type in (_CPU, _PINNED):
        array = np.from_dlpack(export := _Export(producer, CPU))
        if export.dtype:
            array = array.view(NUMPY_DTYPES[export.dtype])
    elif device_type in (_CUDA, _MANAGED):
        cupy = driver.import_cupy()
        with cupy.cuda.Device(ordinal):
            array = cupy.from_dlpack(export := _Export(producer, (device_type, ordinal)))
    else:
        raise ValueError(f"{name} is on DLPack device {device_type!r}; use the CPU or a CUDA GPU")
    if array.size and not export.has_address:
        raise ValueError(f"{name} has no memory; if it has been freed, restore it first")
    if writing and not export.writable:
        raise not_writable(name, "read-only, or exported as a copy")
    if writing and isinstance(array, np.ndarray) and not array.flags.writeable:
        raise not_writable(name, "read-only to NumPy, since it comes by DLPack from before 1.0")
    return array


class DlpackAdapter(Adapter):
    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        x = view("x", arrays[0])
        return call_mixed(op, (x, *arrays[1:]), options, wanted, outs)

    def lend(self, name: str, array: Any, writing: bool) -> Any:
        return view(name, array, writing)


ADAPTER = DlpackAdapter()
