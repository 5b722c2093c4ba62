"""The places where a test can run, behind one interface."""

import functools

import numpy as np
import pytest
from emulator import Emulator
from numpy.lib.array_utils import byte_bounds

from normcupy._cuda.device import Device

# Small enough that small arrays reach the tiers meant for large ones.
TINY_HOPPER = Device("tiny, with clusters", 90, 3, 227 << 10, 64 << 10, 4)
TINY_TURING = Device("tiny, with no clusters", 75, 2, 64 << 10, 64 << 10, 1)


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except Exception:  # no CuPy, no driver or no device
        return False


def whole_buffer(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Backend:
    """NumPy. The others copy a view's whole buffer, so its strides and misalignment carry over."""

    name = "numpy"
    runs_kernels = False

    def put(self, array):
        if array is None:
            return None
        buffer = whole_buffer(array)
        if not buffer.flags.forc or array.size == 0:
            array = buffer = np.array(array, order="C")
        offset = array.ctypes.data - byte_bounds(buffer)[0]
        raw = buffer.ravel(order="K").view(np.uint8)
        return self._view(raw, offset, array.shape, array.strides, array.dtype)

    def _view(self, raw, offset, shape, strides, dtype):
        return np.ndarray(shape, dtype, raw.copy(), offset, strides)

    def get(self, array):
        return np.array(array, order="C")

    def __repr__(self):
        return self.name


class Emulated(Backend):
    runs_kernels = True

    def __init__(self, name, device, edits=()):
        self.name, self.emulator = name, Emulator(device, edits)

    def _view(self, *arguments):
        return super()._view(*arguments).view(self.emulator.Array)


class Gpu(Backend):
    name = "gpu"
    runs_kernels = True

    def _view(self, raw, offset, shape, strides, dtype):
        import cupy

        if raw.size == 0:
            return cupy.empty(shape, dtype)
        return cupy.ndarray(shape, dtype, cupy.asarray(raw).data + offset, strides)

    def get(self, array):
        return array.get()


@functools.cache
def backend_named(name):
    if name in ("hopper", "turing"):
        return Emulated(name, TINY_HOPPER if name == "hopper" else TINY_TURING)
    return Gpu() if name == "gpu" else Backend()


class Producer:
    """Has nothing but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def needs_gigabytes(count):
    import torch

    if torch.cuda.mem_get_info()[0] < count * 2**30:
        pytest.skip(f"needs {count} GB of free GPU memory")
