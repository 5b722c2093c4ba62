"""`capture`, which replays a function of CuPy arrays as a CUDA graph."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from normcupy._capture.outside import Outside
from normcupy.autodiff._arrays import array_module, is_capturing
from normcupy.autodiff._trees import copies, kept, leaves

if TYPE_CHECKING:
    from normcupy._capture.recording import Recording

_T = TypeVar("_T")


def _record(function: Callable[[], Any], results: Any) -> "Recording | None":
    """Records a function that has just given these results, unless it has no use for a graph."""
    if "cupy" not in sys.modules:
        return None
    outside = Outside(function)
    arrays = [
        *outside.arrays,
        *(each for each in leaves(results, kept) if array_module(each) is not np),
    ]
    if not arrays or is_capturing(arrays[0]):
        return None
    if len({each.device.id for each in arrays}) > 1:
        raise RuntimeError("the function has arrays on several GPUs; capture each GPU's work alone")
    from normcupy._capture.recording import Recording

    with arrays[0].device:
        return Recording(function, outside)


def capture(function: Callable[[], _T]) -> Callable[[], _T]:
    """Runs a function once, records its GPU work, and returns a function that replays that work.

    A replay runs no Python, so it costs the host one launch. It works on the same CuPy arrays, so
    give it new inputs in place, as in `batch[...] = next_batch`. Its results are fresh arrays.
    If a variable, attribute or item that the function reads is rebound, the next call warns, runs
    the function and records it again. What cannot be recorded raises an error that names the line.
    On NumPy arrays each call simply runs the function.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> x = np.array([3.0, -3.0])
        >>> step = nc.capture(lambda: nc.rms_norm(x, eps=0.0))
        >>> x[...] = [-2.0, 2.0]
        >>> step()
        array([-1.,  1.])
    """
    recording, lock = _record(function, function()), threading.Lock()

    @functools.wraps(function, updated=())
    def replay() -> _T:
        nonlocal recording
        if (latest := recording) is None:
            return function()
        if latest.is_within_capture():  # The function's work joins that other graph.
            return copies(function())
        with lock:
            if recording is None:
                return function()
            if not recording.outside.has_changed():
                return recording.replay()
            warnings.warn(
                f"{recording.outside.change()} has changed, so the function is recorded again, "
                "which is slow. To avoid that, keep it in a CuPy array and update that in place",
                stacklevel=2,
            )
            results = copies(function())
            recording = _record(function, results)
            return results

    return replay
