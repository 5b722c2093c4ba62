"""Chooses each call's route.

Anything that must see the call (a compiler, a transform, a subclass) gets a registered operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from normcupy._frameworks.base import Adapter, Outs, lost_gradient
from normcupy._frameworks.torch import distributed, eager, storage
from normcupy._layout import Spec
from normcupy._ops.base import Names, Op, by_name


class TorchAdapter(Adapter):
    call_directly = staticmethod(eager.run)

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        return eager.run(op, arrays, options, wanted, outs) or self._call_visibly(
            op, arrays, options, wanted, outs
        )

    def _call_visibly(
        self, op: Op, tensors: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        from normcupy._frameworks.torch import library  # registering takes tenths of a second

        given = by_name(op.slots, (*tensors, *(outs or ())))
        if eager.records_gradient(given.values()):
            op.check_differentiable(options, outs is not None)
        if outs:
            library.check_outs(op, given, options, wanted)
        if distributed.takes(given):
            results = distributed.call(self.call, op, by_name(op.inputs, tensors), options, wanted)
        else:
            results = library.call(op, tensors, options, wanted)
        for name, out in by_name(op.outputs, outs or ()).items():
            out.copy_(results[name].view(out.dtype))
            results[name] = out
        return [results.get(name) for name in op.outputs]

    def lend(self, name: str, array: Any, writing: bool) -> Any:
        transformed = torch._C._functorch.is_functorch_wrapped_tensor(array)
        tangent = forward_ad.unpack_dual(array).tangent
        if (array.requires_grad and torch.is_grad_enabled()) or transformed or tangent is not None:
            raise lost_gradient(name, "torch")
        if writing:
            torch.autograd.graph.increment_version(array)
        return storage.view(name, array if writing or storage.is_plain(array) else array.clone())

    def layout(self, name: str, array: Any) -> tuple[Spec, int | None]:
        return storage.placed_spec(name, array), array.device.index if array.is_cuda else None

    def adopt(self, name: str, array: Any) -> Any:
        return storage.from_view(name, array)


ADAPTER = TorchAdapter()
