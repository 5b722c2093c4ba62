"""Runs a plan on a stream. All that can be worked out beforehand is, and a run changes no state."""

import ctypes
import os
import struct
from collections.abc import Sequence

from normcupy._cuda import compile, driver
from normcupy._cuda.plan import Fill, Launch, Plan

# CUlaunchConfig (grid, block, shared bytes, stream, attributes) and CUlaunchAttribute.
_CONFIG = struct.Struct("7I4xQQI4x")
_ATTRIBUTE = struct.Struct("I4x3I52x")
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_NO_CONTEXT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and _INVALID_HANDLE
_STREAMS_REMEMBERED = 64


def dependent_launch_allowed() -> bool:
    return os.environ.get("NORMCUPY_PDL", "1") != "0"


class _Step:
    def __init__(self, launch: Launch, ordinal: int, dependent: bool) -> None:
        attributes = []
        if launch.cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, launch.cluster, 1, 1))
        if dependent:
            attributes.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self._attribute_count = len(attributes)
        self._launch = launch
        self.function = ctypes.c_void_p(compile.load(launch.kernel, ordinal))
        self.arguments = launch.arguments
        self.configs: dict[int, bytes] = {}

    def config(self, stream: int) -> bytes:
        if len(self.configs) >= _STREAMS_REMEMBERED:
            self.configs.clear()
        launch = self._launch
        config = self.configs[stream] = _CONFIG.pack(
            *(launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes),
            *(stream, ctypes.addressof(self._attributes), self._attribute_count),
        )
        return config


class Program:
    """A plan, compiled and loaded on one device."""

    def __init__(self, plan: Plan, buffers: int, ordinal: int, dependent: bool = True) -> None:
        dependent &= driver.device_facts(ordinal).capability >= 90 and dependent_launch_allowed()
        self._steps = [_Step(launch, ordinal, dependent) for launch in plan.launches]
        self._fills = plan.fills
        self._ordinal = ordinal
        self._several_devices = driver.device_count() > 1
        self._pack = struct.Struct(f"{buffers}Q").pack
        self._launch = driver.raw_function("cuLaunchKernelEx", *[ctypes.c_void_p] * 4)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        if self._several_devices and not driver.is_current(self._ordinal):
            return self._call_on_own_device(addresses, stream)
        buffers = self._pack(*addresses)
        for step in self._steps:
            config = step.configs.get(stream) or step.config(stream)
            parameter = ctypes.c_char_p(buffers + step.arguments)
            status = self._launch(config, step.function, ctypes.byref(parameter), None)
            if status:
                # A new thread has no context; with one device that is cheaper to learn this way.
                if status in _NO_CONTEXT and not driver.is_current(self._ordinal):
                    return self._call_on_own_device(addresses, stream)
                driver.raise_status(status)
        for fill in self._fills:
            self._fill(fill, addresses[fill.buffer], stream)

    def _call_on_own_device(self, addresses: Sequence[int], stream: int) -> None:
        with driver.on_device(self._ordinal):
            self(addresses, stream)

    def _fill(self, fill: Fill, address: int, stream: int) -> None:
        api = driver.api()
        with driver.on_device(self._ordinal):
            if any(fill.element):
                (word,) = struct.unpack("I", fill.element)
                driver.checked(api.cuMemsetD32Async(address, word, fill.size, stream))
            else:
                size = fill.size * len(fill.element)
                driver.checked(api.cuMemsetD8Async(address, 0, size, stream))
