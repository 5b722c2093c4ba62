"""Runs ops on a framework's GPU arrays. A repeat call is one key, one look-up, allocate, launch."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from normcupy._cuda import driver
from normcupy._cuda.device import Device
from normcupy._cuda.launch import Program
from normcupy._cuda.plan import Plan
from normcupy._frameworks.base import Outs, mixed_devices
from normcupy._layout import Result, Spec
from normcupy._ops.base import Names, Op, by_name
from normcupy._ops.overlap import OverlapCheck

_PLANS_KEPT = 2048


class _Prepared(NamedTuple):
    ordinal: int
    check_overlap: OverlapCheck | None
    allocations: list[tuple[int, Callable[[], Any]]]  # by position among the outputs
    scratch_bytes: int
    program: Callable[[Sequence[int], int], None]


class BoundedCache(dict[Any, Any]):
    """A dict, for the speed of its look-up, that drops its oldest entry when full."""

    _lock = threading.Lock()

    def add(self, key: Any, value: Any) -> None:
        with self._lock:
            if len(self) >= _PLANS_KEPT:
                del self[next(iter(self))]
            self[key] = value


class GpuRunner(ABC):
    def __init__(self) -> None:
        self._prepared = BoundedCache()

    @staticmethod
    @abstractmethod
    def describe(array: Any) -> tuple[int, Any]:
        """The address, and a hashable value that determines `spec` and `device_name`."""

    @staticmethod
    @abstractmethod
    def address(result: Any) -> int:
        """Of an array that this runner has allocated."""

    @staticmethod
    @abstractmethod
    def stream(ordinal: int) -> int:
        """The caller's current stream."""

    @abstractmethod
    def spec(self, name: str, array: Any) -> Spec: ...

    @abstractmethod
    def device_name(self, array: Any) -> str:
        """Such as "cuda:0" or "cpu"."""

    @abstractmethod
    def allocator(self, result: Result, ordinal: int) -> Callable[[], Any]: ...

    @abstractmethod
    def scratch(self, size: int, ordinal: int, stream: int) -> Any:
        """Bytes that may be released once the work that uses them is on the stream."""

    def device(self, ordinal: int) -> Device:
        return driver.device_facts(ordinal)

    def load(self, plan: Plan, buffers: int, ordinal: int, dependent: bool) -> Any:
        return Program(plan, buffers, ordinal, dependent)

    def run(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        describe = self.describe
        key = [op, options, wanted]
        addresses = [0] * (len(op.slots) + 1)
        results = [None] * len(op.outputs)
        for slot, array in enumerate((*arrays, *outs) if outs else arrays):
            if array is not None:
                addresses[slot], layout = describe(array)
                key += (slot, layout)
        prepared = self._prepared.get(frozen := tuple(key))
        if prepared is None:
            prepared = self._prepare(op, arrays, options, wanted, outs)
            self._prepared.add(frozen, prepared)

        ordinal, check_overlap, allocations, scratch_bytes, program = prepared
        if outs:
            check_overlap(addresses)
            results[: len(outs)] = outs
        for position, allocate in allocations:
            results[position] = result = allocate()
            addresses[len(arrays) + position] = self.address(result)
        stream = self.stream(ordinal)
        if scratch_bytes:
            scratch = self.scratch(scratch_bytes, ordinal, stream)
            addresses[-1] = self.address(scratch)
        program(addresses, stream)
        return results

    def _prepare(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> _Prepared:
        given = by_name(op.slots, (*arrays, *(outs or ())))
        x_device = self.device_name(given["x"])
        for name, array in given.items():
            if self.device_name(array) != x_device:
                raise mixed_devices(name, self.device_name(array), x_device)
        specs = {name: self.spec(name, array) for name, array in given.items()}
        fresh = op.fresh_results(specs, options, wanted)
        check_overlap = OverlapCheck(op, specs) if outs else None

        ordinal = int(x_device.partition(":")[2])
        specs = specs | {name: result.spec() for name, result in fresh.items()}
        plan = op.plan(specs, options, self.device(ordinal))
        return _Prepared(
            ordinal,
            check_overlap,
            [(op.outputs.index(name), self.allocator(r, ordinal)) for name, r in fresh.items()],
            plan.scratch_bytes,
            self.load(plan, len(op.slots) + 1, ordinal, options.dependent_launch),
        )
