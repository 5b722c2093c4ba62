"""Each op as a registered operator: `normcupy::name(*inputs, options) -> the results present`.

Reverse mode runs a forward op's backward op. A call that a tangent reaches, and the derivative of a
backward op, take the formula in torch's own ops (`decomposed`). A Function's `jvp` would not do: an
outer forward mode takes what that returns for a constant.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from normcupy._base.layout import Result
from normcupy._frameworks.registry import adapter_for
from normcupy._frameworks.torch import decomposed, onnx, private, statistics, storage, tangents
from normcupy._frameworks.torch import overlap as overlap  # registers its own operator
from normcupy._frameworks.torch.checks import check_storages, checked_results
from normcupy._frameworks.torch.gradients import records_gradient, rule_for
from normcupy._frameworks.torch.runner import QuickRunner, Runner
from normcupy._ops import OPS
from normcupy._ops.base import Arrays, Names, Op, by_name

_LIBRARY = torch.library.Library("normcupy", "DEF")
_run = (QuickRunner if private.PRESENT else Runner)().run


def operator_of(op: Op) -> Any:
    return getattr(torch.ops.normcupy, op.name).default


def _described(op: Op, arguments: Sequence[Any]) -> dict[str, Result]:
    return checked_results(op, by_name(op.inputs, arguments[:-1]), *op.decode(arguments[-1]))


def _compute(op: Op, *arguments: Any) -> list[torch.Tensor]:
    results = _run(op, arguments[:-1], *op.decode(arguments[-1]), None)
    assert results, "the dispatcher passes only tensors that have memory"
    return [result for result in results if result is not None]


def _offer_to_inductor(op: Op) -> None:
    """Inductor takes seconds to import, so this waits until it is loaded and traces the op."""
    if private.PRESENT and private.is_inductor_loaded():
        with contextlib.suppress(ImportError):
            from normcupy._frameworks.torch import inductor

            inductor.register(op, operator_of(op))


def _fake(op: Op, *arguments: Any) -> list[torch.Tensor]:
    _offer_to_inductor(op)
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
    results = operator_of(op)(
        *stacked, op.encode(options._replace(batch=options.batch + 1), wanted)
    )
    return tuple(results), 0


def call_decomposed(op: Op, tensors: Sequence[Any], options: Any, wanted: Names) -> dict[str, Any]:
    inputs = by_name(op.inputs, tensors)
    op.check_differentiable(options, has_outs=False)
    check_storages(inputs)
    return decomposed.call(op, inputs, options, checked_results(op, inputs, options, wanted))


def _decomposed(op: Op, *arguments: Any) -> list[torch.Tensor]:
    return [*call_decomposed(op, arguments[:-1], *op.decode(arguments[-1])).values()]


def _check_varied(op: Op, varies: Iterable[Any]) -> None:
    """Refuses a derivative with respect to statistics. `varies` has a flag for each input."""
    varied = {name for name, each in zip(op.inputs, varies, strict=False) if each}
    if varied.intersection(op.saved_statistics):
        raise NotImplementedError(statistics.NO_DERIVATIVE)


def _wrap_autograd(op: Op, key: str) -> None:
    """Wraps the kernel from `register_autograd`, which would silently drop tangents."""
    operator = operator_of(op)
    torchs_kernel = torch.library.get_kernel(operator, key).call_boxed
    own_key = getattr(torch.DispatchKey, key)

    def kernel(keys: Any, *arguments: Any) -> Any:
        x, tensors = arguments[0], [each for each in arguments[:-1] if each is not None]
        if tangents.are_possible(x) and any(map(tangents.is_dual, tensors)):
            tangents.check_not_inductor()
            _check_varied(op, (t is not None and tangents.is_dual(t) for t in arguments[:-1]))
            return _decomposed(op, *arguments)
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


def _wrap_transforms(op: Op, function: Any) -> None:
    """Intercepts a call ahead of torch.func, which takes gradients only from a Function."""
    key = "FuncTorchDynamicLayerFrontMode"
    torchs_kernel = torch.library.get_kernel(operator_of(op), key).call_boxed

    def kernel(keys: Any, *arguments: Any) -> Any:
        tensors = (each for each in arguments[:-1] if each is not None)
        if not (torch.is_grad_enabled() and any(map(_transform_needs_gradient, tensors))):
            return torchs_kernel(keys, *arguments)
        try:
            return [*function.apply(*arguments)]
        except tangents.Found:
            return _decomposed(op, *arguments)

    _LIBRARY.impl(op.name, kernel, key, with_keyset=True)


def _transform_needs_gradient(tensor: torch.Tensor) -> bool:
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and (tensor.requires_grad or _transform_needs_gradient(inner))


def register(op: Op) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.result_names = tuple(_described(op, inputs))
        results, given = by_name(ctx.result_names, output), by_name(op.inputs, inputs)
        if op.forward_op:
            ctx.names, ctx.text, saved = tuple(given), inputs[-1], list(given.values())
        else:
            ctx.rule, saved = rule_for(
                op, op.decode(inputs[-1])[0], op.inputs, given | results, ctx.needs_input_grad
            )
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[name] for name in op.statistics if name in results])

    def backward(ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        by_output, needs = by_name(ctx.result_names, cotangents), ctx.needs_input_grad
        if not op.forward_op:
            return ctx.rule.gradients(ctx.saved_tensors, by_output, needs, run_backward)
        saved = by_name(ctx.names, ctx.saved_tensors)

        def results(inputs: Arrays) -> Arrays:
            return call_decomposed(op, [*map(inputs.get, op.inputs)], *op.decode(ctx.text))

        needed = [name for name, need in zip(op.inputs, needs, strict=False) if need]
        _check_varied(op, needs)
        return (*map(decomposed.vjp(results, saved, by_output, needed).get, op.inputs), None)

    def jvp(ctx: Any, *given: Any) -> None:
        _check_varied(op, (each is not None for each in given))
        raise tangents.Found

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
    # The older batching, of `is_grads_batched` and gradcheck, has no way to register a rule.
    _LIBRARY.impl(op.name, functools.partial(_decomposed, op), "Batched")
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        _wrap_autograd(op, key)
    methods = {
        # A generated rule would lose the marks on the statistics.
        "vmap": staticmethod(functools.partial(_batched, op)),
        "forward": staticmethod(lambda *arguments: tuple(operator_of(op)(*arguments))),
        "setup_context": staticmethod(setup_context),
        "backward": staticmethod(lambda ctx, *cotangents: backward(ctx, cotangents)),
        "jvp": staticmethod(jvp),
    }
    _wrap_transforms(op, type(f"normcupy_{op.name}", (torch.autograd.Function,), methods))


for _op in OPS.values():
    register(_op)


def call(op: Op, tensors: Sequence[Any], options: Any, wanted: Names) -> dict[str, Any]:
    inputs = by_name(op.inputs, tensors)
    # Always with statistics: a program traced without gradients may be trained later.
    arguments = (*tensors, op.encode(options, wanted or op.statistics))
    results = _described(op, arguments)
    if onnx.takes(op):
        needed = {name: result for name, result in results.items() if name not in op.statistics}
        return onnx.call(op, inputs, options, needed)
    if any(storage.is_transformed(tensor) or tensor.is_neg() for tensor in inputs.values()):
        check_storages(inputs)  # torch handles these before our kernel can check them
    return by_name(tuple(results), operator_of(op)(*arguments))


def run_backward(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
    """Runs a backward op for autograd, whose statistics, unlike a caller's, are surely x's own."""
    tensors = [inputs.get(name) for name in op.inputs]
    direct = adapter_for("x", tensors[0]).call_directly(op, tensors, options, wanted, None)
    return by_name(op.outputs, direct) if direct else call(op, tensors, options, wanted)
