"""CuPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from normcupy._cuda import driver
from normcupy._dtypes import NUMPY_DTYPES
from normcupy._frameworks.base import Adapter, Outs
from normcupy._frameworks.gpu import GpuRunner
from normcupy._frameworks.numpy import strided_allocator, strided_spec
from normcupy._layout import Result, Spec
from normcupy._ops.base import Names, Op

cupy = driver.import_cupy()
_current_stream = cupy.cuda.get_current_stream


class _Runner(GpuRunner):
    def __init__(self) -> None:
        super().__init__()
        self._captured_scratch: dict[tuple[int, int, int], Any] = {}

    @staticmethod
    def describe(array: Any) -> tuple[int, Any]:
        data = array.data
        address = data.ptr
        return address, (array.shape, array.strides, array.dtype, data.device_id, address & 15)

    @staticmethod
    def address(result: Any) -> int:
        return result.data.ptr  # type: ignore[no-any-return]

    @staticmethod
    def stream(ordinal: int) -> int:
        return _current_stream(ordinal).ptr  # type: ignore[no-any-return]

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

    def scratch(self, size: int, ordinal: int, stream: int) -> Any:
        capture = driver.capture_id(stream)
        if capture is None:
            return self.allocator(Result((size,), "uint8"), ordinal)()
        # CuPy's pool would hand the memory out again while the graph still writes to it.
        key = (capture, stream, size)
        if key not in self._captured_scratch:
            self._captured_scratch[key] = self.allocator(Result((size,), "uint8"), ordinal)()
        return self._captured_scratch[key]


class CupyAdapter(Adapter):
    def __init__(self) -> None:
        self.runner = _Runner()

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        return self.runner.run(op, arrays, options, wanted, outs)

    def adopt(self, name: str, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            raise ValueError(f"{name} is on cpu but x is on a GPU; move it with cupy.asarray")
        return array


ADAPTER = CupyAdapter()
