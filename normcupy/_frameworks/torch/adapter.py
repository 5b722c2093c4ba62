"""Chooses each call's route, and records it for autograd.

Plain tensors in eager mode go straight to the kernels, which costs a quarter of what a registered
operator does. Anything that must see the call (a compiler, a transform, a subclass) gets the
operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from normcupy._frameworks.base import Adapter, Outs, lost_gradient, run_by
from normcupy._frameworks.torch import distributed, library, storage
from normcupy._frameworks.torch.gradients import gradients, save
from normcupy._ops.base import Names, Op, by_name

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_grad_enabled = torch.is_grad_enabled
_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_bump_versions = torch._C._increment_version


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[Op, Any, Names], *tensors: Any) -> tuple[Any, ...]:
        op, options, wanted = request
        results = storage.run(op, tensors, options, wanted or op.statistics, None)
        save(ctx, op, options, tensors, by_name(op.outputs, results))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        by_result = by_name(ctx.op.outputs, cotangents)
        return None, *gradients(ctx, _run, by_result, ctx.needs_input_grad[1:])


# Function.apply adds only what torch.func needs, and that goes another way.
_apply_eager = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc]


class TorchAdapter(Adapter):
    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        plain, needs_gradient = True, False
        for tensor in (*arrays, *outs) if outs else arrays:
            if tensor is not None:
                if type(tensor) not in _PLAIN or tensor.is_neg():
                    plain = False
                if tensor.requires_grad:
                    needs_gradient = _grad_enabled()
        if needs_gradient:
            op.check_differentiable(options, outs is not None)

        x = arrays[0]
        on_gpu = x.is_cuda
        transformed = _transforms_active() or forward_ad._current_level >= 0
        if not plain or transformed or _dispatch_modes() or _jit_tracing() or not (on_gpu or x.is_cpu):
            return self._call_visibly(op, arrays, options, wanted, outs, transformed)
        if needs_gradient:
            return _apply_eager((op, options, wanted), *arrays)  # type: ignore[no-any-return]
        results = (storage.run_on_gpu if on_gpu else storage.run)(op, arrays, options, wanted, outs)
        if outs:
            _bump_versions([out for out in outs if out is not None])
        return results

    def _call_visibly(
        self, op: Op, tensors: Sequence[Any], options: Any, wanted: Names, outs: Outs, transformed: bool
    ) -> list[Any]:
        given = by_name(op.slots, (*tensors, *(outs or ())))
        if outs:
            library.check_outs(op, given, options, wanted)
        if distributed.takes(given):
            results = distributed.call(self.call, op, by_name(op.inputs, tensors), options, wanted)
        else:
            results = library.call(op, tensors, options, wanted, transformed)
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
        return storage.view(name, array if writing else array.resolve_neg())

    def adopt(self, name: str, array: Any) -> Any:
        return storage.from_view(name, array)


ADAPTER = TorchAdapter()
_run = run_by(ADAPTER.call)
library.register_all(_run)
