"""The adapter for CuPy arrays."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from normcupy._base.code_builder import CodeBuilder
from normcupy._base.dtypes import BYTE_FLOATS, NUMPY_DTYPES
from normcupy._base.layout import Result, Spec
from normcupy._cuda import driver, graph
from normcupy._frameworks.base import Adapter, Outs, mixed_devices, strided_spec
from normcupy._frameworks.gpu import GpuRunner
from normcupy._frameworks.launcher import Launcher
from normcupy._frameworks.numpy import strided_allocator
from normcupy._ops.base import Arrays, Names, Op

cupy = driver.import_cupy()
_current_stream = cupy.cuda.get_current_stream
_CUBLAS_COMPUTE_32F, _CUBLAS_GEMM_DEFAULT = 68, -1
_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16


def _add_product(x: Any, weight: Any, y: Any, *, to_y: bool) -> None:
    """Has cuBLAS store x @ weight.T in y, or add it to y. All three are row-major."""
    cublas, runtime = cupy.cuda.cublas, cupy.cuda.runtime
    factors, (outputs, width) = np.array([1, to_y], np.float32), weight.shape
    narrow = runtime.CUDA_R_16F if x.dtype == np.float16 else runtime.CUDA_R_16BF
    result_type = runtime.CUDA_R_32F if y.itemsize == 4 else narrow
    # By default cuBLAS may round the parts of a long sum to 16 bits. The handle is this thread's.
    mode = cublas.getMathMode(handle := x.device.cublas_handle)
    cublas.setMathMode(handle, mode | _CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        # cuBLAS's matrices are column-major, so it is asked for weight @ x.T.
        cublas.gemmEx(
            *(handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
            *(outputs, x.size // width, width, factors.ctypes.data),
            *(weight.data.ptr, narrow, width, x.data.ptr, narrow, width),
            *(factors[1:].ctypes.data, y.data.ptr, result_type, outputs),
            *(_CUBLAS_COMPUTE_32F, _CUBLAS_GEMM_DEFAULT),
        )
    finally:
        cublas.setMathMode(handle, mode)


def _on_device(ordinal: int, allocate: Callable[[], Any]) -> Callable[[], Any]:
    def allocate_on_device() -> Any:
        with cupy.cuda.Device(ordinal):
            return allocate()

    return allocate if driver.device_count() == 1 else allocate_on_device


class CupyAdapter(GpuRunner, Adapter):
    address = staticmethod(attrgetter("data.ptr"))

    def prepare(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Launcher | None:
        if all(a is None or isinstance(a, cupy.ndarray) for a in (*arrays, *(outs or ()))):
            return super().prepare(op, arrays, options, wanted, outs)
        return None

    def write_guards(self, code: CodeBuilder, arrays: Arrays) -> None:
        for name, array in arrays.items():
            code.require(f"type({name}) is {code.bind(f'{name}_type', type(array))}")
            for trait in ("shape", "strides", "dtype", "data.device_id"):
                expected = code.bind(f"{name}_{trait.replace('.', '_')}", attrgetter(trait)(array))
                code.require(f"{name}.{trait} == {expected}")
            code.add(f"{name}_at = {name}.data.ptr")

    @staticmethod
    def stream(ordinal: int) -> int:
        return _current_stream(ordinal).ptr

    def current_stream(self, ordinal: int) -> int:
        return self.stream(ordinal)

    def spec(self, name: str, array: Any) -> Spec:
        return strided_spec(name, array, array.data.ptr)

    def device_name(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def allocator(self, result: Result, ordinal: int) -> Callable[[], Any]:
        dtype = NUMPY_DTYPES["uint8" if result.dtype in BYTE_FLOATS else result.dtype]
        return _on_device(ordinal, strided_allocator(cupy.ndarray, result, dtype))

    def scratch_allocator(self, size: int, ordinal: int) -> Callable[[], Any]:
        def allocate() -> Any:
            stream = self.stream(ordinal)
            if stream and cupy.cuda.runtime.streamIsCapturing(stream) and not graph.is_recording():
                # A shared pool would hand the memory out again while the graph still writes to it.
                # With a stream-ordered allocation, the graph itself allocates and frees it.
                return cupy.ndarray((size,), np.uint8, cupy.cuda.malloc_async(size))
            return cupy.ndarray((size,), np.uint8)

        return _on_device(ordinal, allocate)

    call = call_directly = GpuRunner.run  # type: ignore[assignment]

    def product(self, x: Any, weight: Any, bias: Any, dtype: str) -> Any:
        """CuPy's own product would need 16-bit factors in float32, and use no tensor cores."""
        for name, array in (("weight", weight), ("bias", bias)):
            if array is not None and array.device != x.device:
                raise mixed_devices(name, self.device_name(array), self.device_name(x))
        is_narrow = x.dtype == weight.dtype and x.itemsize == 2
        is_served = is_narrow and dtype in (x.dtype.name, "float32")
        fits = all(0 < each.size < 2**31 for each in (x, weight))
        with x.device:
            has_cores = x.dtype == np.float16 or self.device(x.device.id).capability >= 80
            if not (is_served and fits and has_cores):
                return super().product(x, weight, bias, dtype)
            y = cupy.empty((*x.shape[:-1], len(weight)), NUMPY_DTYPES[dtype])
            if bias is not None:
                y[...] = bias
            x, weight = cupy.ascontiguousarray(x), cupy.ascontiguousarray(weight)
            _add_product(x, weight, y, to_y=bias is not None)
            return y

    def from_foreign(self, name: str, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            raise ValueError(f"{name} is on cpu but x is on a GPU; move it with cupy.asarray")
        return array


ADAPTER = CupyAdapter()
