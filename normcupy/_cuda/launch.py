"""Runs a plan on a stream. All that can be worked out beforehand is."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any

from normcupy._cuda import compile, driver
from normcupy._cuda.plan import Fill, Launch, Plan

# CUlaunchConfig (grid, block, shared bytes, stream, attributes) and CUlaunchAttribute.
_CONFIG = struct.Struct("7I4xQQI4x")
_ATTRIBUTE = struct.Struct("I4x3I52x")
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6
_NO_CONTEXT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and _INVALID_HANDLE
_STREAMS_REMEMBERED = 64

# Takes the buffers' addresses and a stream.
Program = Callable[[Sequence[int], int], None]


def dependent_launch_allowed() -> bool:
    return os.environ.get("NORMCUPY_PDL", "1") != "0"


class _Configs(dict[int, bytes]):
    """One launch's CUlaunchConfig, by stream."""

    def __init__(self, launch: Launch, dependent: bool) -> None:
        attributes = []
        if launch.cluster > 1:
            attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, launch.cluster, 1, 1))
        if launch.cooperative:
            attributes.append(_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0))
        if dependent:
            attributes.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self._attribute_count = len(attributes)
        self._shape = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)

    def __missing__(self, stream: int) -> bytes:
        if len(self) >= _STREAMS_REMEMBERED:
            self.clear()
        attributes = ctypes.addressof(self._attributes)
        config = self[stream] = _CONFIG.pack(
            *self._shape, stream, attributes, self._attribute_count
        )
        return config


def _parameter(template: bytes) -> tuple[Any, Any]:
    """A kernel's one parameter, and the list of pointers to it that the driver takes."""
    memory = ctypes.create_string_buffer(template)
    return memoryview(memory).cast("B"), ctypes.byref(ctypes.c_void_p(ctypes.addressof(memory)))


def _fill(fill: Fill, address: int, stream: int, ordinal: int) -> None:
    api = driver.api()
    with driver.on_device(ordinal):
        if any(fill.element):
            (word,) = struct.unpack("I", fill.element)
            driver.checked(api.cuMemsetD32Async(address, word, fill.size, stream))
        else:
            driver.checked(api.cuMemsetD8Async(address, 0, fill.size * len(fill.element), stream))


def load(plan: Plan, buffers: int, ordinal: int, dependent: bool = True) -> Program:
    """Compiles a plan's kernels on a device."""
    dependent &= driver.device_facts(ordinal).capability >= 90 and dependent_launch_allowed()
    steps: list[tuple[_Configs, Any, bytes, list[Any]]] = [
        (
            _Configs(each, dependent),
            ctypes.c_void_p.from_param(compile.load(each.kernel, ordinal)),
            bytes(8 * buffers) + each.arguments,
            [],  # parameters that no thread is using
        )
        for each in plan.launches
    ]
    several_devices = driver.device_count() > 1
    pack_into = struct.Struct(f"{buffers}Q").pack_into
    launch_kernel, fills = driver.raw_function("cuLaunchKernelEx"), plan.fills

    def program(addresses: Sequence[int], stream: int) -> None:
        if several_devices and not driver.is_current(ordinal):
            with driver.on_device(ordinal):
                return program(addresses, stream)
        for configs, function, template, spare in steps:
            try:
                parameter = spare.pop()
            except IndexError:
                parameter = _parameter(template)
            pack_into(parameter[0], 0, *addresses)
            status = launch_kernel(configs[stream], function, parameter[1], None)
            spare.append(parameter)
            if status:
                if status not in _NO_CONTEXT or driver.is_current(ordinal):
                    driver.raise_status(status)
                # A new thread has no context; with one device that is cheaper to learn this way.
                with driver.on_device(ordinal):
                    return program(addresses, stream)
        for fill in fills:
            _fill(fill, addresses[fill.buffer], stream, ordinal)

    return program
