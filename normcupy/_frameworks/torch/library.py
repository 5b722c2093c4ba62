"""Each op as a registered operator: `normcupy::name(*inputs, options) -> the results present`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from normcupy._frameworks.torch import onnx, private, storage
from normcupy._frameworks.torch.checks import check_storages, checked_results
from normcupy._frameworks.torch.gradients import records_gradient, rule_for
from normcupy._frameworks.torch.runner import QuickRunner, Runner
from normcupy._layout import Result
from normcupy._ops import OPS
from normcupy._ops.base import Names, Op, by_name

_LIBRARY = torch.library.Library("normcupy", "DEF")
_run = (QuickRunner if private.PRESENT else Runner)().run
_for_transforms: dict[Op, Any] = {}


def _operator(op: Op) -> Any:
    return getattr(torch.ops.normcupy, op.name).default


def _described(op: Op, arguments: Sequence[Any]) -> dict[str, Result]:
    return checked_results(op, by_name(op.inputs, arguments[:-1]), *op.decode(arguments[-1]))


def _compute(op: Op, *arguments: Any) -> list[torch.Tensor]:
    results = _run(op, arguments[:-1], *op.decode(arguments[-1]), None)
    assert results, "the dispatcher passes only tensors that have memory"
    return [result for result in results if result is not None]


def _fake(op: Op, *arguments: Any) -> list[torch.Tensor]:
    return [
        storage.empty(result, arguments[0].device) for result in _described(op, arguments).values()
    ]


def _batched(op: Op, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    *tensors, text = arguments
    options, wanted = op.decode(text)
    stacked = [
        tensor
        if tensor is None
        else tensor.expand(info.batch_size, *tensor.shape)
        if dim is None
        else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims, strict=False)
    ]
    results = _operator(op)(*stacked, op.encode(options._replace(batch=options.batch + 1), wanted))
    return results, [0] * len(results)


def _refuse_tangents(*_: Any) -> None:
    raise NotImplementedError(
        "normcupy's ops have no forward mode (jvp); use reverse mode, or torch's own ops here"
    )


def _guard_autograd(op: Op, key: str) -> None:
    """Wraps the kernel from `register_autograd`, which would silently drop tangents."""
    operator = _operator(op)
    torchs_kernel = torch.library.get_kernel(operator, key).call_boxed
    own_key = getattr(torch.DispatchKey, key)

    def kernel(keys: Any, *arguments: Any) -> Any:
        x, tensors = arguments[0], [each for each in arguments[:-1] if each is not None]
        # Outside forward mode x is its own primal, so the other tensors need no check.
        if forward_ad.unpack_dual(x).primal is not x and any(
            forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
        ):
            _refuse_tangents()
        if type(x) is not torch.Tensor and onnx.takes(op):  # a program that was exported before
            options = op.decode(arguments[-1])[0]
            if not options.batch:
                inputs = by_name(op.inputs, arguments)
                return [*onnx.call(op, inputs, options, _described(op, arguments)).values()]
        if records_gradient(tensors) or keys.highestPriorityTypeId() != own_key:
            return torchs_kernel(keys, *arguments)
        # A compiled graph's calls come here. With nothing to record, they skip that kernel's cost.
        return operator.redispatch(keys.remove(own_key), *arguments)

    _LIBRARY.impl(op.name, kernel, key, with_keyset=True)


def _register(op: Op) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.result_names = tuple(_described(op, inputs))
        results = by_name(ctx.result_names, output)
        operands = by_name(op.inputs, inputs) | results
        ctx.rule, saved = rule_for(op, op.decode(inputs[-1])[0], op.inputs, operands)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)  # without it, a jvp of vmap fails before it can say why
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[name] for name in op.statistics if name in results])

    def backward(ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        by_output = by_name(ctx.result_names, cotangents)
        return ctx.rule.gradients(ctx.saved_tensors, by_output, ctx.needs_input_grad)

    optional = "".join(f"Tensor? {name}, " for name in op.inputs[1:])
    _LIBRARY.define(
        f"{op.name}(Tensor x, {optional}str options) -> Tensor[]",
        # A result's layout follows x's, so a compiler must not change that.
        tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    _LIBRARY.impl(op.name, functools.partial(_compute, op), "CompositeExplicitAutograd")
    name = f"normcupy::{op.name}"
    torch.library.register_fake(name, functools.partial(_fake, op), lib=_LIBRARY)
    torch.library.register_autograd(name, backward, setup_context=setup_context, lib=_LIBRARY)
    torch.library.register_vmap(name, functools.partial(_batched, op), lib=_LIBRARY)
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        _guard_autograd(op, key)
    # torch.func takes derivatives only from a Function.
    _for_transforms[op] = type(
        f"normcupy_{op.name}",
        (torch.autograd.Function,),
        {
            "generate_vmap_rule": True,
            "forward": staticmethod(lambda *arguments: tuple(_operator(op)(*arguments))),
            "setup_context": staticmethod(setup_context),
            "backward": staticmethod(lambda ctx, *cotangents: backward(ctx, cotangents)),
            "jvp": staticmethod(_refuse_tangents),
        },
    )


for _op in OPS.values():
    _register(_op)


def call(op: Op, tensors: Sequence[Any], options: Any, wanted: Names) -> dict[str, Any]:
    inputs = by_name(op.inputs, tensors)
    # Always with statistics: a program traced without gradients may be trained later.
    arguments = (*tensors, op.encode(options, wanted or op.statistics))
    results = _described(op, arguments)
    if onnx.takes(op):
        needed = {name: result for name, result in results.items() if name not in op.statistics}
        return onnx.call(op, inputs, options, needed)
    transformed = any(map(storage.is_transformed, inputs.values()))
    if transformed or any(tensor.is_neg() for tensor in inputs.values()):
        check_storages(inputs)  # torch handles these before our kernel can check them
    operator = _for_transforms[op].apply if transformed else _operator(op)
    return by_name(tuple(results), operator(*arguments))
