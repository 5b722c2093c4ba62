"""Runs ops on a framework's GPU arrays.

A repeat call has only a few microseconds on the host, too few for loops over its operands. So the
first call with some layouts is checked and planned, and then written out as a routine, like this:

    x, residual, weight, bias, gate, scale = arrays
    if not (residual is None): return None
    ...  # the framework's own tests of x and weight, which also find x_at and weight_at
    y = allocate_y()
    ...  # the launches
    return (y, None, None, None, None)
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from normcupy._cuda import driver, launch
from normcupy._cuda.device import Device
from normcupy._frameworks.base import Outs, mixed_devices
from normcupy._layout import VECTOR_BYTES, Result, Spec
from normcupy._ops.base import Arrays, Names, Op, Specs, by_name
from normcupy._ops.overlap import OverlapCheck
from normcupy._straight_line import StraightLine, listed

_PLANS_KEPT = 2048
LAYOUTS_KEPT = 64  # for each size of x; they are tried in turn, the latest used first

# Takes a call's arrays and outs. It gives the op's outputs, or None, with nothing done, if the
# arrays are not like those that it was written for.
Routine = Callable[[Sequence[Any], Outs], Sequence[Any] | None]


class BoundedCache(dict[Any, Any]):
    """A dict, for the speed of its look-up, that drops its oldest entry when full."""

    _lock = threading.Lock()

    def add(self, key: Any, value: Any) -> None:
        with self._lock:
            if len(self) >= _PLANS_KEPT and key not in self:
                del self[next(iter(self))]
            self[key] = value


def _bring_forward(routines: list[Routine], routine: Routine) -> None:
    """A race between threads can only lose a routine, which is then written again."""
    for place, each in enumerate(routines):
        if each is routine:
            routines[0], routines[place] = routine, routines[0]
            return


def variables(names: Iterable[str], present: Container[str]) -> str:
    return listed(name if name in present else "None" for name in names)


def start_routine(op: Op, arrays: Sequence[Any], outs: Outs) -> tuple[StraightLine, Arrays]:
    """A routine that has named a call's arrays and seen that the same are absent; and the rest."""
    code, outs = StraightLine("arrays", "outs"), outs or ()
    given, out_names = by_name(op.slots, (*arrays, *outs)), op.outputs[: len(outs)]
    code.add(f"{listed(op.inputs)} = arrays")
    code.require("outs" if outs else "outs is None")
    if outs:
        code.add(f"{listed(out_names)} = outs")
    for name in (*op.inputs, *out_names):
        if name not in given:
            code.require(f"{name} is None")
    return code, given


class GpuRunner(ABC):
    address: Callable[[Any], int]  # of an array that this runner has allocated

    def __init__(self) -> None:
        self._routines = BoundedCache()

    @abstractmethod
    def write_tests(self, code: StraightLine, arrays: Arrays) -> None:
        """Writes tests that the variables of these names, whatever they hold, have these arrays'
        types, layouts and device. Then `<name>_at` must hold each one's address."""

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

    partition_sizes = driver.PARTITION_SIZES
    write_launches = staticmethod(launch.write)

    def run(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any] | None:
        """The op's outputs, or None, with nothing done, if `prepare` declines."""
        try:
            key = (op, options, wanted, arrays[0].nbytes)  # quicker to get than a shape
            known = self._routines.get(key, ())
        except (TypeError, RuntimeError):  # sizes that are symbolic or ragged
            return None
        for routine in known:
            if results := routine(arrays, outs):
                if routine is not known[0]:
                    _bring_forward(known, routine)
                return results
        routine = self.prepare(op, arrays, options, wanted, outs)
        if routine is None:
            return None
        self._routines.add(key, [routine, *known][:LAYOUTS_KEPT])
        return routine(arrays, outs)

    def prepare(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Routine | None:
        """A subclass returns None for arrays that it does not take."""
        code, given = start_routine(op, arrays, outs)
        specs = self.write_call(code, op, given, options, wanted)
        code.add(f"return {variables(op.outputs, specs)}")
        return code.function()

    def write_call(
        self, code: StraightLine, op: Op, given: Arrays, options: Any, wanted: Names
    ) -> Specs:
        """Checks a call and writes it. Gives all its operands, each in a variable of its name, as
        the `given` ones must be already."""
        device = self.device_name(given["x"])
        for name, array in given.items():
            if self.device_name(array) != device:
                raise mixed_devices(name, self.device_name(array), device)
        specs = {name: self.spec(name, array) for name, array in given.items()}
        fresh = op.fresh_results(specs, options, wanted)

        self._write_recognition(code, given, specs)
        if written := {id(given[name]) for name in op.outputs if name in given}:
            replaced = [n for n in op.overwritable if n in given and id(given[n]) in written]
            check = code.bind("check_overlap", OverlapCheck(op, specs, replaced).check)
            code.add(f"{check}({listed(f'{name}_at' for name in given)})")
        specs |= {name: result.spec() for name, result in fresh.items()}
        self.write_work(code, op, specs, fresh, options, device)
        return specs

    def write_work(
        self,
        code: StraightLine,
        op: Op,
        specs: Specs,
        fresh: Mapping[str, Result],
        options: Any,
        device: str,
    ) -> None:
        """Writes what allocates the `fresh` results and fills all."""
        ordinal = int(device.partition(":")[2])
        plan = op.plan(specs, options, self.device(ordinal))
        code.add(f"stream = {code.bind('stream_of', self.stream)}({ordinal})")
        if plan.needs_whole_device:
            share = self.partition_sizes.refresh(self.stream(ordinal))
            code.require(f"{code.bind('partition_sizes', self.partition_sizes)}[stream] == {share}")
            if share:
                plan = op.plan(specs, options, self.device(ordinal).partition(share))
        allocators = {name: self.allocator(result, ordinal) for name, result in fresh.items()}
        if plan.scratch_bytes:
            allocators["scratch"] = self.scratch_allocator(plan.scratch_bytes, ordinal)
        code.bind("address", self.address)
        for name, allocate in allocators.items():
            code.add(f"{name}_at = address({name} := {code.bind(f'allocate_{name}', allocate)}())")
        buffers = [*(f"{name}_at" for name in specs), "scratch_at" if plan.scratch_bytes else "0"]
        self.write_launches(code, plan, buffers, ordinal, options.dependent_launch)

    def _write_recognition(self, code: StraightLine, given: Arrays, specs: Specs) -> None:
        """Tests all that was read of the arrays to check and plan the call."""
        first_name = {id(array): name for name, array in reversed(list(given.items()))}
        twins = {name: first_name[id(a)] for name, a in given.items() if first_name[id(a)] != name}
        for name, twin in twins.items():
            code.require(f"{name} is {twin}")
        distinct = {name: array for name, array in given.items() if name not in twins}
        self.write_tests(code, distinct)
        for name in distinct:
            alignment = specs[name].alignment
            mask = min(2 * alignment, VECTOR_BYTES) - 1  # for this alignment and no greater
            code.require(f"{name}_at & {mask} == {alignment & mask}")
        for name, twin in twins.items():
            code.add(f"{name}_at = {twin}_at")
