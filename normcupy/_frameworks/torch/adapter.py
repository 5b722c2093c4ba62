"""Chooses each call's route, and records it for autograd.

Plain tensors in eager mode go straight to the kernels, which costs a quarter of what a registered
operator does. Anything that must see the call (a compiler, a transform, a subclass) gets the
operator.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from normcupy._frameworks.base import Adapter, Outs, lost_gradient
from normcupy._frameworks.torch import distributed, storage
from normcupy._frameworks.torch.gradients import save
from normcupy._layout import Spec
from normcupy._ops.base import Names, Op, by_name

_PLAIN = storage.PLAIN
_run_on_gpu = storage.run_on_gpu
_grad_enabled = torch.is_grad_enabled
_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_bump_versions = torch._C._increment_version


class _Eager(torch.autograd.Function):
    """Returns the outputs that come before the statistics."""

    @staticmethod
    def forward(ctx: Any, op: Op, options: Any, *tensors: Any) -> tuple[Any, ...]:
        results = storage.run(op, tensors, options, op.statistics, None)
        save(ctx, op, options, (*tensors, *results))
        return tuple(results[: len(results) - len(op.statistics)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return (
            None,
            None,
            *ctx.rule.gradients(ADAPTER.call, ctx, cotangents, ctx.needs_input_grad[2:]),
        )


# Function.apply adds only what torch.func needs, and that goes another way.
_apply_eager = super(torch.autograd.Function, _Eager).apply


def _records_gradient(tensors: Iterable[Any]) -> bool:
    return _grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


class TorchAdapter(Adapter):
    def call_directly(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any] | None:
        if (
            _transforms_active()
            or _dispatch_modes()
            or _jit_tracing()
            or forward_ad._current_level >= 0
        ):
            return None
        x = arrays[0]
        results = None
        if type(x) in _PLAIN and x.is_cuda and not (x.requires_grad and _grad_enabled()):
            results = _run_on_gpu(op, arrays, options, wanted, outs)
        if results is None:
            needs_gradient = False
            for tensor in (*arrays, *outs) if outs else arrays:
                if tensor is not None:
                    if not storage.is_plain(tensor):
                        return None
                    needs_gradient |= tensor.requires_grad
            if needs_gradient and _grad_enabled():
                op.check_differentiable(options, outs is not None)
                return None if wanted else _apply_eager(op, options, *arrays)
            results = storage.run(op, arrays, options, wanted, outs)
        if outs:
            all_given = outs[0] is not None and outs[-1] is not None
            _bump_versions(outs if all_given else [out for out in outs if out is not None])
        return results

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        return self.call_directly(op, arrays, options, wanted, outs) or self._call_visibly(
            op, arrays, options, wanted, outs
        )

    def _call_visibly(
        self, op: Op, tensors: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        from normcupy._frameworks.torch import library  # registering takes tenths of a second

        given = by_name(op.slots, (*tensors, *(outs or ())))
        if _records_gradient(given.values()):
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
        if (array.requires_grad and _grad_enabled()) or transformed or tangent is not None:
            raise lost_gradient(name, "torch")
        if writing:
            _bump_versions([array])
        return storage.view(name, array if writing or storage.is_plain(array) else array.clone())

    def layout(self, name: str, array: Any) -> tuple[Spec, int | None]:
        return storage.placed_spec(name, array), array.device.index if array.is_cuda else None

    def adopt(self, name: str, array: Any) -> Any:
        return storage.from_view(name, array)


ADAPTER = TorchAdapter()
