"""Runs ops on a framework's GPU arrays. A repeat call is one key, one look-up, allocate, launch.

This is the path whose cost on the host is measured in microseconds, so it is written for speed.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from normcupy._cuda import driver, launch
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._frameworks.base import Outs, mixed_devices
from normcupy._layout import Result, Spec
from normcupy._ops.base import Names, Op, by_name
from normcupy._ops.overlap import OverlapCheck

_PLANS_KEPT = 2048

# Takes the addresses of the inputs and of `outs`, allocates the other results, and launches.
Prepared = Callable[[list[int], Outs], list[Any]]


class BoundedCache(dict[Any, Any]):
    """A dict, for the speed of its look-up, that drops its oldest entry when full."""

    _lock = threading.Lock()

    def add(self, key: Any, value: Any) -> None:
        with self._lock:
            if len(self) >= _PLANS_KEPT:
                del self[next(iter(self))]
            self[key] = value


def in_place(arrays: Sequence[Any], outs: tuple[Any, ...]) -> bool:
    """Whether the outputs are the very first inputs, x and perhaps the residual."""
    return outs[0] is arrays[0] and outs[-1] is arrays[len(outs) - 1] is not None


class GpuRunner(ABC):
    address: Callable[[Any], int]  # of an array that this runner has allocated

    def __init__(self) -> None:
        self._prepared = BoundedCache()

    @staticmethod
    @abstractmethod
    def describe(arrays: Sequence[Any], key: list[Any], addresses: list[int]) -> bool:
        """Adds each array's address, and to the key all that `spec` and `device_name` read of it.

        Gives up, and returns False, at an array that is not this framework's plain kind, or that
        asks for a gradient.
        """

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

    def scratch_allocator(self, size: int, ordinal: int) -> Callable[[], Any]:
        """Gives bytes that may be released once the work that uses them is on the stream."""
        return self.allocator(Result((size,), "uint8"), ordinal)

    def device(self, ordinal: int) -> Device:
        return driver.device_facts(ordinal)

    def load(self, plan: Plan, buffers: int, ordinal: int, dependent: bool) -> launch.Program:
        return launch.load(plan, buffers, ordinal, dependent)

    def run(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any] | None:
        """The op's outputs, or None, with nothing done, if `describe` gives up."""
        addresses: list[int] = []
        prepared = self.find(op, arrays, options, wanted, outs, addresses)
        return prepared(addresses, outs) if prepared else None

    def find(
        self,
        op: Op,
        arrays: Sequence[Any],
        options: Any,
        wanted: Names,
        outs: Outs,
        addresses: list[int],
    ) -> Prepared | None:
        key: list[Any] = [op, options, wanted]
        if not self.describe(arrays, key, addresses):
            return None
        if outs:
            if in_place(arrays, outs):
                key.append(len(outs))
                addresses += addresses[: len(outs)]
            elif not self.describe(outs, key, addresses):
                return None
        prepared: Prepared | None = self._prepared.get(frozen := tuple(key))
        if prepared is None:
            prepared = self._prepare(op, arrays, options, wanted, outs)
            self._prepared.add(frozen, prepared)
        return prepared

    def _prepare(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Prepared:
        given = by_name(op.slots, (*arrays, *(outs or ())))
        x_device = self.device_name(given["x"])
        for name, array in given.items():
            if self.device_name(array) != x_device:
                raise mixed_devices(name, self.device_name(array), x_device)
        specs = {name: self.spec(name, array) for name, array in given.items()}
        fresh = op.fresh_results(specs, options, wanted)
        replaced = op.inputs[: len(outs)] if outs and in_place(arrays, outs) else ()
        check_overlap = OverlapCheck(op, specs, replaced).check

        ordinal = int(x_device.partition(":")[2])
        specs = specs | {name: result.spec() for name, result in fresh.items()}
        plan = op.plan(specs, options, self.device(ordinal))
        program = self.load(plan, len(specs) + 1, ordinal, options.dependent_launch)
        allocations = [(op.outputs.index(n), self.allocator(r, ordinal)) for n, r in fresh.items()]
        allocate_scratch = plan.scratch_bytes and self.scratch_allocator(
            plan.scratch_bytes, ordinal
        )
        absent = (None,) * (len(op.outputs) - len(outs or ()))
        address, stream = self.address, self.stream

        if not outs and not allocate_scratch and [position for position, _ in allocations] == [0]:
            allocate_y, others = allocations[0][1], absent[1:]

            def prepared_for_one_result(addresses: list[int], outs: Outs) -> list[Any]:
                y = allocate_y()
                program((*addresses, address(y), 0), stream(ordinal))
                return [y, *others]

            return prepared_for_one_result

        def prepared(addresses: list[int], outs: Outs) -> list[Any]:
            if outs:
                check_overlap(addresses)
            results = list(outs + absent if outs else absent)
            for position, allocate in allocations:
                results[position] = result = allocate()
                addresses.append(address(result))
            addresses.append(address(_scratch := allocate_scratch()) if allocate_scratch else 0)
            program(addresses, stream(ordinal))
            return results

        return prepared
