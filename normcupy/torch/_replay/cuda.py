"""Records CUDA graphs through torch, and asks about the device."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import cuda

from normcupy._base.code_builder import CodeBuilder, listed
from normcupy._cuda import context, driver, launch
from normcupy._frameworks.torch import private
from normcupy._frameworks.torch.private.replay import begin_allocating, end_allocating
from normcupy.kernels.utility import _copy_bytes

DEVICE_TYPE = "cuda"
_NON_BLOCKING = 1
# A pool may come out this much larger than the activations that it holds.
_WASTE = 1.3
recording = threading.RLock()  # torch allows one capture at a time.
# torch's allocators may still refer to a graph whose capture failed, so these are never freed.
_failed: list[Any] = []

new_pool = cuda.graph_pool_handle


def is_available() -> bool:
    return cuda.is_available() and torch.version.hip is None


def stream_of(device: torch.device) -> int | None:
    """Gives the device's current stream, or None if the caller is recording a graph of its own."""
    return None if cuda.is_current_stream_capturing() else private.stream_getter()(device.index)


def generator_of(device: torch.device) -> torch.Generator:
    return cuda.default_generators[device.index]


def total_memory(device: torch.device) -> int:
    return cuda.get_device_properties(device).total_memory


def free_cached_memory(device: torch.device) -> None:
    """Frees the dropped pools too. With expandable segments, torch would wait only for the stream
    that recorded in them, and not for the one that replays."""
    cuda.current_stream(device).synchronize()
    with recording:
        cuda.empty_cache()


def has_room_for_activations(device: torch.device) -> bool:
    """Whether a second copy of a step's activations would fit. A pool keeps its copy even while a
    step of another shape runs without a graph."""
    peak, now = cuda.max_memory_allocated(device), cuda.memory_allocated(device)
    return peak + _WASTE * (peak - now) < cuda.mem_get_info(device)[0] + cuda.memory_reserved(
        device
    )


@functools.lru_cache(1024)
def copier(sizes: tuple[int, ...], device: torch.device) -> Callable[[Any, Any], Any]:
    """Gives a function that copies runs of these sizes on the current stream. It takes the targets'
    addresses and the sources'."""
    code, buffers = CodeBuilder("copy", ["targets", "sources"]), []
    for side in ("targets", "sources"):
        names = [f"{side}_{number}" for number in range(len(sizes))]
        code.add(f"{listed(names)} = {side}")
        buffers += names + ["0"] * (_copy_bytes.SPANS - len(sizes))
    current_stream = functools.partial(private.stream_getter(), device.index)
    code.add(f"stream = {code.call('current_stream', current_stream)}")
    launch.write(code, _copy_bytes.plan(sizes), buffers, device.index, False)
    return code.function()


@functools.cache
def _capture_stream(ordinal: int, replaying_stream: int) -> tuple[Any, Any]:
    """Gives the stream that records for another, and the pool of its cuBLAS workspaces.

    cuBLAS has a workspace for each stream, so graphs that may run side by side need different ones.
    torch's own streams will not do, since it hands the same few to everybody.
    """
    with context.on_device(ordinal):
        stream = int(driver.checked(driver.api().cuStreamCreate(_NON_BLOCKING)))
    return cuda.ExternalStream(stream, ordinal), new_pool()


def _make_workspaces(device: torch.device, pool: Any) -> None:
    """Has cuBLAS allocate its workspaces in a pool that holds nothing else. Other code may free
    them at any time, as Inductor does, and the recordings go on writing there."""
    begin_allocating(device.index, pool)
    try:
        with torch.no_grad():
            square = torch.zeros(16, 16, dtype=torch.float16, device=device)
            torch.addmm(square[0], square, square @ square)
    finally:
        end_allocating(device.index, pool)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pauses the garbage collector, since destroying a CUDA graph spoils a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _recover(graph: Any, device: torch.device, pool: Any) -> None:
    """Does what torch skips when CUDA has rejected a capture. Only the end of a good capture lets
    the random generator be used again."""
    _failed.append(graph)
    with contextlib.suppress(RuntimeError):  # Some versions have done this already.
        end_allocating(device.index, pool)
    good = cuda.CUDAGraph()
    good.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    good.capture_end()


def record(function: Callable[[], Any], device: torch.device, pool: Any) -> tuple[Any, Any]:
    """Calls the function, but runs none of its kernels. It gives its result, and an object whose
    `replay` method runs them. If this raises, the pool must not be used again."""
    stream, workspaces = _capture_stream(device.index, private.stream_getter()(device.index))
    stream.wait_stream(cuda.current_stream(device))
    with recording, _without_collecting(), cuda.device(device), cuda.stream(stream):
        _make_workspaces(device, workspaces)
        stream.synchronize()
        graph = cuda.CUDAGraph()
        if torch.is_inference_mode_enabled():
            # The first graph makes the generator's seed, which every later capture must update.
            with torch.inference_mode(False):
                graph.register_generator_state(generator_of(device))
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return function(), graph
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(graph, device, pool)
                raise
