"""Two real processes, joined by gloo on the loopback interface."""

import copy
import os
from contextlib import nullcontext
from functools import partial
from itertools import product

import oracle
import pytest
import torch
import torch.distributed as dist
from masks import oracle_mask
from ranks import on_two_ranks
from torch import nn
from torch.nn import functional

import normcupy as nc
import normcupy.torch as nct


def data_parallel(rank, mesh):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    reference = nn.Sequential(
        nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8, 1e-6), nn.GroupNorm(2, 8)
    )
    x = torch.randn(2, 3, 8)
    replicated, sharded = copy.deepcopy(reference), copy.deepcopy(reference)
    (reference.double()(x.double().flatten(0, 1)).sin().sum() / 2).backward()
    for model, wrap in (
        (replicated, nn.parallel.DistributedDataParallel),
        (sharded, lambda m: fully_shard(m, mesh=mesh)),
    ):
        assert len(nct.patch(model, blocks=False).replaced) == 3
        wrapped = wrap(model)
        wrapped(x[rank]).sin().sum().backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            whole = ours.grad.full_tensor() if model is sharded else ours.grad
            torch.testing.assert_close(whole, theirs.grad.float(), rtol=1e-4, atol=1e-5)


def dtensors(rank, mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    # Each function, its reference, and the axes along which x can be cut with no gather.
    cases = [
        (nc.rms_norm, lambda x, w: functional.rms_norm(x, (6,), w, 1e-6), (0, 1)),
        (lambda x, w: nc.group_norm(x, 2, w), lambda x, w: functional.group_norm(x, 2, w), (0,)),
        (
            lambda x, w: nc.swiglu(nc.add_layer_norm(x, x, w)[0]),
            lambda x, w: swiglu(functional.layer_norm(2 * x, (6,), w)),
            (0, 1),
        ),
        (
            nc.fuse(lambda x, w: nc.rms_norm(x + w) * w),
            lambda x, w: functional.rms_norm(x + w, (6,), eps=1e-6) * w,
            (0, 1),
        ),
        (nc.math.maximum, torch.maximum, (0, 1)),
        (
            torch.compile(nc.layer_norm, fullgraph=True, backend="aot_eager"),
            lambda x, w: functional.layer_norm(x, (6,), w),
            None,
        ),
    ]

    def swiglu(x):
        return functional.silu(x[..., :3]) * x[..., 3:]

    torch.manual_seed(0)
    whole = [torch.randn(5, 6, 6), torch.randn(6)]  # 5 samples do not divide evenly
    for ours, reference, independent in cases:
        doubles = [tensor.double().requires_grad_() for tensor in whole]
        expected = reference(*doubles)
        expected_gradients = torch.autograd.grad(expected.sin().sum(), doubles)
        for axis in range(3) if independent else [1]:
            placements = zip(whole, (Shard(axis), Replicate()), strict=True)
            tensors = [
                distribute_tensor(t.clone(), mesh, [p]).requires_grad_() for t, p in placements
            ]
            if independent and axis in independent:
                with CommDebugMode() as communication:
                    assert ours(*tensors).placements == (Shard(axis),)
                assert communication.get_total_counts() == 0
            y = ours(*tensors)
            found = (y, *torch.autograd.grad(y.full_tensor().sin().sum(), tensors))
            for a, b in zip(found, (expected, *expected_gradients), strict=True):
                torch.testing.assert_close(a.full_tensor(), b.float(), rtol=1e-4, atol=1e-5)
    with pytest.raises(TypeError, match="weight is a plain tensor"):
        nc.rms_norm(tensors[0], whole[1])


def column_parallel(rank, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    def by_columns(tensors):
        return [distribute_tensor(tensor.clone(), mesh, [Shard(1)]) for tensor in tensors]

    torch.manual_seed(0)
    for columns in (8, 5):
        *halves, dy = torch.randn(3, 4, columns)
        doubles = [half.double().requires_grad_() for half in halves]
        expected = oracle.gated(*doubles, activation="silu")[0]
        expected = expected, *torch.autograd.grad(expected, doubles, dy.double())
        gate, up, cotangent = by_columns([*halves, dy])
        with CommDebugMode() as communication:
            y = nc.swiglu(gate.requires_grad_(), up.requires_grad_())
            found = y, *torch.autograd.grad(y, (gate, up), cotangent)
        assert communication.get_total_counts() == 0
        for a, b in zip(found, expected, strict=True):
            assert a.placements == (Shard(1),)
            torch.testing.assert_close(a.full_tensor(), b.float(), rtol=1e-5, atol=1e-6)

    # Packed halves and a scale found from the row each tie a column to others.
    halves = torch.randn(2, 4, 8)
    packed = nc.swiglu(*by_columns(halves[:1])).full_tensor()
    expected = oracle.gated(halves[0].double(), activation="silu")[0]
    torch.testing.assert_close(packed, expected.float(), rtol=1e-5, atol=1e-6)
    y = oracle.gated(*halves.double(), activation="silu")[0]
    for given, expected_scale in ((None, y.abs().amax(-1, keepdim=True) / 448), (0.5, 0.5)):
        values, scale = nc.swiglu(*by_columns(halves), quantize=nc.FP8(scale=given))
        assert (values.placements == (Shard(1),)) == (given is not None)
        assert torch.allclose(
            scale.full_tensor().double() / expected_scale, torch.ones(()).double()
        )
        whole = values.double().full_tensor()
        torch.testing.assert_close(whole, y / expected_scale, rtol=2**-4, atol=2**-10)


def losses(rank, mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def head(x, weight, labels, reduction):
        logits = functional.linear(x, weight).movedim(-1, 1)
        return functional.cross_entropy(logits, labels, reduction=reduction)

    cases = [
        (lambda x, w, _: nc.softmax(x * w.sum(0)), lambda x, w, _: (x * w.sum(0)).softmax(-1)),
        (
            lambda x, w, y: nc.cross_entropy(x * w.sum(0), y),
            lambda x, w, y: functional.cross_entropy((x * w.sum(0)).movedim(-1, 1), y),
        ),
        *(
            (partial(nc.linear_cross_entropy, reduction=each), partial(head, reduction=each))
            for each in ("mean", "none")
        ),
    ]
    torch.manual_seed(0)
    x, weight, labels = torch.randn(5, 3, 6), torch.randn(7, 6), torch.randint(6, (5, 3))
    labels[0] = -100
    for ours, reference in cases:
        doubles = [each.double().requires_grad_() for each in (x, weight)]
        expected = reference(*doubles, labels)
        expected = expected, *torch.autograd.grad(expected.sin().sum(), doubles)
        for cuts in [(Shard(0), Replicate()), (Shard(2), Shard(1))]:
            *leaves, y = (
                distribute_tensor(each.clone(), mesh, [cut])
                for each, cut in zip((x, weight, labels), (*cuts, Shard(0)), strict=True)
            )
            found = ours(*(each.requires_grad_() for each in leaves), y)
            if found.ndim and cuts[0] == Shard(0):
                assert found.placements == (Shard(0),)
            found = found, *torch.autograd.grad(found.full_tensor().sin().sum(), leaves)
            for a, b in zip(found, expected, strict=True):
                torch.testing.assert_close(a.full_tensor(), b.float(), rtol=1e-4, atol=1e-5)


def dropout(rank, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    def eager(x):
        return nc.dropout(x, 0.25, key=2**40 + 3)

    torch.manual_seed(0)
    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager", dynamic=False)
    shapes = [(5, 3, 16), (3, 5, 7), (2, 1, 3)]  # The last leaves a rank one row, or none.
    for function, shape, axis in [*product([eager], shapes, range(3)), (compiled, shapes[0], 1)]:
        whole, mask = torch.randn(2, *shape), torch.tensor(oracle_mask(shape, 0.25, 2**40 + 3))
        x, dy = (distribute_tensor(each.clone(), mesh, [Shard(axis)]) for each in whole)
        with CommDebugMode() if function is eager else nullcontext() as communication:
            y = function(x.requires_grad_())
            found = y, *torch.autograd.grad(y, x, dy)
        assert function is compiled or communication.get_total_counts() == 0
        for ours, theirs in zip(found, whole * mask, strict=True):
            assert ours.placements == (Shard(axis),)
            torch.testing.assert_close(ours.full_tensor(), theirs.float())


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        data_parallel(rank, mesh)
        dtensors(rank, mesh)
        column_parallel(rank, mesh)
        losses(rank, mesh)
        dropout(rank, mesh)
    finally:
        dist.destroy_process_group()


@pytest.mark.no_gpu
def test_ddp_fsdp_and_dtensor(tmp_path):
    on_two_ranks(worker, tmp_path / "store")
