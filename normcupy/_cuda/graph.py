"""Records CuPy's work as a CUDA graph that owns its temporaries."""

import contextlib
import ctypes
import functools
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from normcupy._cuda import driver

_CUBLAS = "cupy_backends.cuda.libs.cublas"
_CUBLAS_FILE = "cublas64_{}.dll" if sys.platform == "win32" else "libcublas.so.{}"
_PRODUCTS = re.compile(r"[sdcz]?gemm\w*(Ex|Batched)")
# CuPy may name a product's arithmetic by a cudaDataType, and cuBLAS takes a cublasComputeType_t.
_COMPUTE_TYPES = {0: 68, 4: 68, 1: 70, 5: 70}
ONE_STREAM = "a recording holds the work of one stream; choose the stream around the replay"

_lock = threading.Lock()  # A recording replaces some of CuPy's names, so there is one at a time.
_thread = threading.local()


def is_recording() -> bool:
    """Whether this thread is recording a `Graph`."""
    return getattr(_thread, "is_recording", False)


def _diverted(owner: Any, name: str, ours: Callable[..., Any]) -> Any:
    """Sends the recording thread's calls to `ours`, which gets the original function first."""
    from unittest import mock

    original = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        function = functools.partial(ours, original) if is_recording() else original
        return function(*arguments, **options)

    return mock.patch.object(owner, name, call)


def _refuse_seed(*_: Any) -> NoReturn:
    raise RuntimeError(
        "its seed is on the host, so each replay would draw the same numbers. Make a "
        "cupy.random.default_rng() outside the function, and draw from that"
    )


def _refuse_stream(*_: Any) -> NoReturn:
    raise RuntimeError(ONE_STREAM)


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def _new_block(blocks: list[Any], device: Any, size: int) -> Any:
    """Allocates for a recording's pool, which would free a block that the graph still uses."""
    cuda = driver.import_cupy().cuda
    if cuda.Device() != device:
        raise RuntimeError("a recording holds the work of one GPU; capture each by itself")
    blocks.append(cuda.Memory(size))
    return cuda.MemoryPointer(blocks[-1], 0)


class Graph:
    """A CUDA graph on the current device, with the memory that was allocated as it was recorded."""

    def __init__(self) -> None:
        self._cupy = driver.import_cupy()
        self.device = self._cupy.cuda.Device()
        # CUDA refuses the default stream during a blocking stream's capture. So work that another
        # library puts there raises, and is not silently left out.
        self._stream = self._cupy.cuda.Stream(non_blocking=False)
        self._blocks: list[Any] = []
        allocate = functools.partial(_new_block, self._blocks, self.device)
        self._pool = self._cupy.cuda.MemoryPool(allocate)
        self._workspace: Any = None
        self._graph: Any = None
        self._fft_plans: list[Any] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records the work of its body, and runs none of it."""
        cupy = self._cupy
        cupy.get_default_memory_pool().free_all_blocks()  # to make room for a pool of our own
        with _lock, self._stream, contextlib.ExitStack() as stack:
            stack.enter_context(cupy.cuda.using_allocator(self._pool.malloc))
            if torch := _torch_on_gpu():  # On any other stream, its work would be left out.
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(self.device.id)))
            for each in self._diversions():
                stack.enter_context(_diverted(*each))
            self._stream.begin_capture()
            _thread.is_recording = True
            try:
                yield
            except BaseException:
                with contextlib.suppress(RuntimeError):  # The failure may have spoilt the capture.
                    self._stream.end_capture()
                raise
            finally:
                _thread.is_recording = False
            self._graph = self._stream.end_capture()
        self._pool.free_all_blocks()  # Its cycles would hold the blocks until the next collection.
        if "cupy.cuda.cufft" in sys.modules:  # The cache would free a plan that the graph uses.
            self._fft_plans = [node.plan for _, node in cupy.fft.config.get_plan_cache()]

    def launch(self, stream: Any) -> None:
        self._graph.launch(stream)

    def _diversions(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        yield self._cupy.random.RandomState, "__getattribute__", _refuse_seed
        yield random, "_urandom", _refuse_seed  # A generator that is given no seed calls this.
        if torch := _torch_on_gpu():
            yield torch.cuda, "set_stream", _refuse_stream
        for name in ("__enter__", "use"):
            yield self._cupy.cuda.Stream.__base__, name, self._enter_stream
        cublas = sys.modules.get(_CUBLAS)  # CuPy imports it for its first product.
        for name in filter(_PRODUCTS.fullmatch, dir(cublas)):
            yield cublas, name, functools.partial(self._product, name)

    def _enter_stream(self, enter: Callable[[Any], Any], stream: Any) -> Any:
        return enter(stream) if stream == self._stream else _refuse_stream()

    def _product(self, name: str, _: Any, handle: int, *arguments: int) -> None:
        """Calls cuBLAS as CuPy would. CuPy refuses to during a capture, though cuBLAS allows it."""
        cublas = sys.modules[_CUBLAS]
        # torch may have loaded another major version beside CuPy's.
        library = ctypes.CDLL(_CUBLAS_FILE.format(cublas.getVersion(handle) // 10000))

        def call(function: str, *words: int) -> None:
            cublas.check_status(library[function](*map(ctypes.c_int64, (handle, *words))))

        if name.startswith("gemm"):
            *rest, compute_type, algorithm = arguments
            arguments = (*rest, _COMPUTE_TYPES.get(compute_type, compute_type), algorithm)
        if self._workspace is None:
            # These are cuBLAS's own sizes, so that it picks the kernels that it picks eagerly.
            is_hopper = driver.device_facts(self.device.id).capability >= 90
            self._workspace = self._cupy.cuda.Memory((32 if is_hopper else 4) << 20)
        # CuPy sets the stream before each call of its own, which also takes our workspace away.
        call("cublasSetStream_v2", self._stream.ptr)
        call("cublasSetWorkspace_v2", self._workspace.ptr, self._workspace.size)
        call(f"cublas{name[0].upper()}{name[1:]}", *arguments)
