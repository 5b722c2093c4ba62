"""The loss for torch's tensors.

Its loop is one operator, so that a compiler neither unrolls it nor holds two chunks at once. An
exported program stores another, which finds out at each call which gradients are needed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from normcupy._base.dtypes import arithmetic_dtype, dtype_name
from normcupy._base.layout import dense_strides
from normcupy._frameworks.base import mixed_devices
from normcupy._frameworks.torch import distributed, products
from normcupy._linear_loss import chunks
from normcupy._linear_loss.chunks import Options, Wanted
from normcupy._ops.base import by_name

_OPTIONS = "int ignore_index, float? smoothing, float? softcap, float? z_loss, bool is_summed"
_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor labels"


class _Torch(chunks.Framework):
    def cast(self, array: Any, dtype: Any) -> Any:
        return array.to(dtype)

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return torch.cat([*arrays])

    def add_product(self, total: Any, a: Any, b: Any, dtype: Any) -> Any:
        return products.product(a, b, dtype) if total is None else products.add_product(total, a, b)


class _OldBatching(_Torch):
    """The batching of `is_grads_batched` and gradcheck takes no `out=`."""

    overwrites = False

    def add_product(self, total: Any, a: Any, b: Any, dtype: Any) -> Any:
        return a.to(dtype) @ b.to(dtype) + (0 if total is None else total)


def _run(framework: _Torch, *arguments: Any) -> list[Tensor]:
    """Gives the loss, and then the wanted gradients."""
    inputs, (cotangent, wanted, *options) = arguments[:4], arguments[4:]
    with torch.autocast(inputs[0].device.type, enabled=False):
        loss, gradients = chunks.run(framework, inputs, cotangent, Options(*options), wanted)
    # autograd would refuse an update in place, such as `losses *= mask`, if the loss were a view.
    return [loss.clone(), *(each.contiguous() for each in gradients if each is not None)]


@torch.library.custom_op(
    "normcupy::linear_cross_entropy_chunks",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? cotangent, bool[] wanted, {_OPTIONS}) -> Tensor[]",
)
def _chunks(*arguments: Any) -> list[Tensor]:
    return _run(_Torch(torch), *arguments)


@_chunks.register_fake
def _fake(x: Any, weight: Any, bias: Any, labels: Any, _: Any, wanted: Wanted, *rest: Any) -> Any:
    real = getattr(torch, arithmetic_dtype(dtype_name(x.dtype)))
    loss = x.new_empty(() if Options(*rest).is_summed else labels.shape, dtype=real)
    gradients = (x.shape, x.dtype), (weight.shape, real), (weight.shape[:1], real)
    pairs = zip(gradients, wanted, strict=True)
    return [loss, *(x.new_empty(shape, dtype=dtype) for (shape, dtype), want in pairs if want)]


@_chunks.register_vmap
def _batched(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    def sample(take: Callable[[Tensor, int], Tensor]) -> list[Any]:
        pairs = zip(arguments, in_dims, strict=True)
        return [take(each, dim) if isinstance(dim, int) else each for each, dim in pairs]

    if not info.batch_size:  # A sample of zeros gives the results' shapes.
        results = _chunks(*sample(lambda each, dim: each.sum(dim, dtype=each.dtype)))
        return [each.new_empty(0, *each.shape) for each in results], 0
    samples = (_chunks(*sample(partial(Tensor.select, index=n))) for n in range(info.batch_size))
    return [torch.stack(each) for each in zip(*samples, strict=True)], 0


def _in_place(gradients: Sequence[Tensor], wanted: Wanted) -> list[Tensor | None]:
    """Puts None in the places of the gradients that are not wanted."""
    remaining = iter(gradients)
    return [next(remaining) if want else None for want in wanted]


def _refuse(ctx: Any, *_: Any) -> NoReturn:
    raise NotImplementedError(
        "linear_cross_entropy has no forward mode and no second derivative; "
        "use cross_entropy(x @ weight.T, labels) for those"
    )


class _Loss(torch.autograd.Function):
    generate_vmap_rule = True
    jvp = staticmethod(_refuse)

    @staticmethod
    def forward(x: Any, weight: Any, bias: Any, labels: Any, made: Any, options: Any) -> Any:
        return tuple(_chunks(x, weight, bias, labels, None, made, *options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.made, ctx.options = inputs[4:]
        ctx.save_for_backward(*inputs[:4], *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Any, *_: Any) -> Any:
        if cotangent is None:
            return (None,) * 6
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        early = _in_place(saved[4:], ctx.made)
        found = _Gradients.apply(wanted, ctx.options, cotangent, *saved[:4], *early)
        return *_in_place(found, wanted), None, None, None


class _Gradients(torch.autograd.Function):
    """The gradients depend on the inputs. Without this node, autograd would take them for
    constants."""

    generate_vmap_rule = True
    jvp = backward = staticmethod(_refuse)

    @staticmethod
    def forward(wanted: Wanted, options: Options, cotangent: Any, *saved: Any) -> Any:
        inputs, early = saved[:4], saved[4:]

        def run_again() -> list[Any]:
            return _in_place(_chunks(*inputs, cotangent, wanted, *options)[1:], wanted)

        gradients = chunks.backward(inputs, early, cotangent, wanted, run_again)
        return tuple(each for each in gradients if each is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_forward()  # The generated vmap rule counts on this.


def _differentiable(x: Any, weight: Any, bias: Any, labels: Any, *given: Any) -> Any:
    options, records = Options(*given), torch.is_grad_enabled()
    wanted = [records and each is not None and each.requires_grad for each in (x, weight, bias)]
    return _Loss.apply(x, weight, bias, labels, chunks.made_early(x, options, wanted), options)[0]


_LIBRARY = torch.library.Library("normcupy", "FRAGMENT")
_LIBRARY.define(f"linear_cross_entropy({_INPUTS}, {_OPTIONS}) -> Tensor")
_LIBRARY.impl("linear_cross_entropy", _differentiable, "CompositeImplicitAutograd")
_LIBRARY.impl("linear_cross_entropy_chunks", partial(_run, _OldBatching(torch)), "Batched")


def _on_shards(x: Any, weight: Any, bias: Any, labels: Any, options: Options) -> Any:
    """Each rank loops over its own rows of a DTensor, and has the whole weight."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, whole = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    rows = [p if type(p) is Shard and p.dim < labels.ndim else Replicate() for p in x.placements]
    summed = [Partial() if p.is_shard() else p for p in rows]
    x, own_labels = (each.redistribute(mesh, rows).to_local() for each in (x, labels))
    weight, bias = (
        None if each is None else each.redistribute(mesh, whole).to_local(grad_placements=summed)
        for each in (weight, bias)
    )
    local = loss(x, weight, bias, own_labels, options)
    if options.is_summed:
        return DTensor.from_local(local, mesh, summed).redistribute(mesh, whole)
    strides = dense_strides(labels.shape)
    return DTensor.from_local(local, mesh, rows, shape=labels.shape, stride=strides)


def loss(x: Any, weight: Any, bias: Any, labels: Any, options: Options) -> Any:
    if distributed.takes(by_name(("x", "weight", "bias", "labels"), (x, weight, bias, labels))):
        return _on_shards(x, weight, bias, labels, options)
    for name, tensor in (("weight", weight), ("bias", bias), ("labels", labels)):
        if tensor is not None and tensor.device != x.device:
            raise mixed_devices(name, str(tensor.device), str(x.device))
    dtype, device = getattr(torch, chunks.product_dtype(x, weight, bias)), x.device.type
    if dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    is_stored = torch.compiler.is_exporting()
    call = torch.ops.normcupy.linear_cross_entropy if is_stored else _differentiable
    return call(x.to(dtype), weight.to(dtype), bias, labels, *options)
