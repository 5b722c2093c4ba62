"""CuPy arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from normcupy._cuda import driver
from normcupy._dtypes import NUMPY_DTYPES
from normcupy._frameworks.base import Adapter, strided_spec
from normcupy._frameworks.gpu import GpuRunner
from normcupy._frameworks.numpy import strided_allocator
from normcupy._layout import Result, Spec

cupy = driver.import_cupy()
_ndarray = cupy.ndarray
_current_stream = cupy.cuda.get_current_stream


class CupyAdapter(GpuRunner, Adapter):
    def __init__(self) -> None:
        super().__init__()
        self._captured_scratch: dict[tuple[int, int, int], Any] = {}

    address = staticmethod(operator.attrgetter("data.ptr"))

    @staticmethod
    def describe(arrays: Sequence[Any], key: list[Any], addresses: list[int]) -> bool:
        for array in arrays:
            if array is None:
                key.append(None)
            elif isinstance(array, _ndarray):
                data = array.data
                addresses.append(address := data.ptr)
                key += (array.shape, array.strides, array.dtype, data.device_id, address & 15)
            else:
                return False
        return True

    @staticmethod
    def stream(ordinal: int) -> int:
        return _current_stream(ordinal).ptr

    def spec(self, name: str, array: Any) -> Spec:
        return strided_spec(name, array, array.data.ptr)

    def device_name(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def allocator(self, result: Result, ordinal: int) -> Callable[[], Any]:
        dtype = NUMPY_DTYPES["uint8" if result.dtype.startswith("float8") else result.dtype]
        allocate = strided_allocator(cupy.ndarray, result, dtype)
        if driver.device_count() == 1:
            return allocate

        def allocate_on_device() -> Any:
            with cupy.cuda.Device(ordinal):
                return allocate()

        return allocate_on_device

    def scratch_allocator(self, size: int, ordinal: int) -> Callable[[], Any]:
        allocate = super().scratch_allocator(size, ordinal)

        def allocate_for_stream() -> Any:
            stream = self.stream(ordinal)
            capture = driver.capture_id(stream)
            if capture is None:
                return allocate()
            # CuPy's pool would hand the memory out again while the graph still writes to it.
            key = (capture, stream, size)
            if key not in self._captured_scratch:
                self._captured_scratch[key] = allocate()
            return self._captured_scratch[key]

        return allocate_for_stream

    call = call_directly = GpuRunner.run  # type: ignore[assignment]

    def adopt(self, name: str, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            raise ValueError(f"{name} is on cpu but x is on a GPU; move it with cupy.asarray")
        return array


ADAPTER = CupyAdapter()
