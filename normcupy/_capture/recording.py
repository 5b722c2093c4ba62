"""One recording of a function: its graph, its results, and the checks that a replay does all that
the function would."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from normcupy._capture.outside import Outside, is_library
from normcupy._cuda import driver, streams
from normcupy._cuda.graph import ONE_STREAM, Graph
from normcupy.autodiff._arrays import is_plain_array
from normcupy.autodiff._trees import copies, tree_map

cupy = driver.import_cupy()


def _users_line(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in innermost_first:
        if not is_library(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{line}"
    return "the function"


class _Allocations(cupy.cuda.MemoryHook):  # type: ignore[name-defined, misc]
    """Holds the user's line for each allocation that has not been freed."""

    name = "normcupy.capture"

    def __init__(self) -> None:
        self.lines: dict[int, str] = {}

    def malloc_postprocess(self, *, mem_ptr: int, pmem_id: int, **_: Any) -> None:
        if mem_ptr:
            self.lines[pmem_id] = _users_line(traceback.walk_stack(sys._getframe()))

    def free_preprocess(self, *, pmem_id: int, **_: Any) -> None:
        self.lines.pop(pmem_id, None)

    def disowned(self, result: Any) -> Any:
        """Views a result without counting as a use of its memory, which the graph keeps anyway."""
        if not (is_plain_array(result) or isinstance(result, int | float | complex | str)):
            raise TypeError(
                f"it returns a {type(result).__name__}; return CuPy arrays, alone or in dicts, "
                "lists, tuples and dataclasses"
            )
        if not isinstance(result, cupy.ndarray) or id(memory := result.data.mem) not in self.lines:
            return result
        unowned = cupy.cuda.UnownedMemory(memory.ptr, memory.size, None, memory.device_id)
        pointer = cupy.cuda.MemoryPointer(unowned, result.data.ptr - memory.ptr)
        return cupy.ndarray(result.shape, result.dtype, pointer, result.strides)


class Recording:
    def __init__(self, function: Callable[[], Any], outside: Outside) -> None:
        self.outside, self._graph = outside, Graph()
        self._finished = cupy.cuda.Event(disable_timing=True)
        self._finished.record()  # The first replay follows the run that came before it.
        self._refuse_source()
        if outside.stream:
            raise RuntimeError(
                f"nc.capture cannot record the use of {outside.stream}: {ONE_STREAM}"
            )
        with _Allocations() as allocations:
            try:
                with self._graph.recording():
                    self._results = tree_map(allocations.disowned, function(), allocations.disowned)
            except BaseException as error:
                outside.restore()  # An array that the function has kept was never computed.
                if isinstance(error, MemoryError) or not isinstance(error, Exception):
                    raise
                line = _users_line(reversed([*traceback.walk_tb(error.__traceback__)]))
                raise RuntimeError(
                    f"nc.capture cannot record {line}: {error}\nA recording holds only the GPU's "
                    "work. Copy to and from the host, and wait for the GPU, outside the function."
                ) from error
            if allocations.lines:
                gc.collect()
        try:
            self._refuse_effects(allocations.lines.values())
        except RuntimeError:
            self.replay()  # The arrays that the function has kept would otherwise hold garbage.
            raise

    def _refuse_source(self) -> None:
        if source := self.outside.source():
            raise RuntimeError(
                f"nc.capture cannot record a function that takes values from {source}, since a "
                "replay would repeat the first. Write them to a CuPy array before each call"
            )

    def _refuse_effects(self, kept: Iterable[str]) -> None:
        self._refuse_source()
        if change := self.outside.change():
            advice = "Keep it in a CuPy array and update that in place, or change it outside"
            if "_pullback" in change:
                advice = "Set the layer's `training` to False, and differentiate it with nc.grad"
            raise RuntimeError(
                f"nc.capture cannot record a function that changes {change}, since a replay runs "
                f"no Python. {advice}"
            )
        for line in kept:
            raise RuntimeError(
                f"nc.capture cannot record a function that keeps the array made at {line}, since "
                "each replay would overwrite it. Return it, or copy it into an array of your own"
            )

    def is_within_capture(self) -> bool:
        return streams.is_captured(streams.cupys_stream(self._graph.device.id))

    def replay(self) -> Any:
        with self._graph.device:
            stream = cupy.cuda.get_current_stream()
            stream.wait_event(self._finished)  # The last replay may have been on another stream.
            self._graph.launch(stream)
            results = copies(self._results)
            self._finished.record(stream)
        return results
