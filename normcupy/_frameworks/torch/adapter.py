"""Chooses between the eager fast path and a registered operator.

Anything that must see the call (a compiler, a transform, a subclass) gets a registered operator.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

from normcupy._base.layout import Spec
from normcupy._frameworks.base import Adapter, Function, Outs, lost_gradient, not_writable
from normcupy._frameworks.torch import (
    checks,
    distributed,
    eager,
    private,
    statistics,
    storage,
    tangents,
)
from normcupy._frameworks.torch.gradients import records_gradient
from normcupy._ops.base import Arrays, Names, Op, by_name
from normcupy._ops.overlap import OverlapCheck


class TorchAdapter(Adapter):
    framework = "torch"

    if private.PRESENT:
        call_directly = staticmethod(eager.run)

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        return self.call_directly(op, arrays, options, wanted, outs) or self._call_operator(
            op, arrays, options, wanted, outs
        )

    def _call_operator(
        self, op: Op, tensors: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        from normcupy._frameworks.torch import library  # registering takes tenths of a second

        given = by_name(op.slots, (*tensors, *(outs or ())))
        inputs = by_name(op.inputs, tensors)
        if records_gradient(given.values()) or (outs and tangents.reach(inputs.values())):
            op.check_differentiable(options, outs is not None)
        if outs:
            checks.checked_results(op, given, options, wanted)
            checks.check_memory(op, given)
        if distributed.takes(given):
            results = distributed.call(self.call, op, inputs, options, wanted)
        else:
            if op.saved_statistics:
                tensors = statistics.from_caller(op, tensors)
            results = library.call(op, tensors, options, wanted)
            if wanted:
                results |= statistics.for_caller(inputs["x"], results)
        for name, out in by_name(op.outputs, outs or ()).items():
            result = results[name]
            out.copy_(result.view(out.dtype) if out.dtype == torch.uint8 else result)
            results[name] = out
        return [results.get(name) for name in op.outputs]

    def call_either(self, quick: Function, general: Function, arrays: Sequence[Any]) -> Any:
        """A compiler's tensors are functional, and it sees both passes at once. Any other tracer's
        program may be differentiated later."""
        is_settled = private.PRESENT and eager.can_bypass_dispatcher(arrays)
        if not is_settled and all(hasattr(each, "from_functional") for each in arrays):
            is_settled = not (torch.compiler.is_exporting() or any(map(tangents.is_dual, arrays)))
        return (quick if is_settled and not records_gradient(arrays) else general)(*arrays)

    def product(self, x: Any, weight: Any, bias: Any, dtype: str) -> Any:
        storage.check_devices(by_name(("x", "weight", "bias"), (x, weight, bias)))
        native, device = getattr(torch, dtype), x.device.type
        is_cast = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_cast else nullcontext():
            return torch.nn.functional.linear(x.to(native), weight.to(native), bias)

    def check_outs(self, op: Op, results: Sequence[Any], outs: Arrays) -> None:
        if records_gradient([*results, *outs.values()]) or tangents.reach(results):
            op.check_differentiable(None, has_outs=True)
        storage.check_devices(given := {"x": results[0], **outs})
        checks.check_memory(op, given)
        # Addresses also show an output that overlaps itself, or two storages of the same memory.
        plain = {name: out for name, out in outs.items() if storage.is_plain(out)}
        specs = {name: storage.spec_of(name, out) for name, out in plain.items()}
        OverlapCheck(op, specs).check([out.data_ptr() for out in plain.values()])

    def to_foreign(self, name: str, array: Any, writing: bool) -> Any:
        storage.spec_of(name, array)  # refuses sparse and nested tensors, which DLPack cannot carry
        tangent = forward_ad.unpack_dual(array).tangent
        if records_gradient([array]) or storage.is_transformed(array) or tangent is not None:
            raise lost_gradient(name, "torch")
        storage.check_storage(name, array)
        if not writing:
            return storage.view(name, array if storage.has_memory(array) else array.clone())
        if not storage.has_memory(array):
            raise not_writable(name, "lazily negated, or has no memory of its own")
        torch.autograd.graph.increment_version(array)
        return storage.view(name, array)

    def layout(self, name: str, array: Any) -> tuple[Spec, int | None]:
        return storage.spec_with_alignment(
            name, array
        ), array.device.index if array.is_cuda else None

    def from_foreign(self, name: str, array: Any) -> Any:
        return storage.from_view(name, array)

    def copy_if_saved(self, borrowed: Any, native: Sequence[Any]) -> Any:
        may_record = records_gradient(native) or any(map(storage.is_transformed, native))
        return borrowed.clone() if may_record else borrowed

    def current_stream(self, ordinal: int) -> int:
        return storage.current_stream(ordinal)


ADAPTER = TorchAdapter()
