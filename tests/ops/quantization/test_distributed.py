"""Quantised DTensors, in two real processes that gloo joins on the loopback interface."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import normal
from quantized import assert_quantized, on_host
from ranks import on_two_ranks

import normcupy as nc

# Each format, and the axes along which x can be cut with no gather.
CASES = [
    (nc.FP8(block=32, row_multiple=4), [0]),
    (nc.INT8(), [0]),
    (nc.INT8(0.5), [0, 1]),
    (nc.MXFP8(), [0]),
    (nc.NVFP4(), [0]),
    (nc.NVFP4(swizzle=True), []),
]


def whole(tensor):
    """gloo carries no FP8 or FP4, so the shards travel as arrays."""
    (placement,), shards = tensor.placements, [None, None]
    dist.all_gather_object(shards, on_host(tensor.to_local()))
    return np.concatenate(shards, placement.dim) if placement.is_shard() else shards[0]


def worker(rank, store):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, x = dist.device_mesh.init_device_mesh("cpu", (2,)), normal((5, 96))
    for format, axes in CASES:
        for axis in range(2):
            sharded = distribute_tensor(torch.tensor(x), mesh, [Shard(axis)])
            values, scale = nc.quantize(sharded, format)
            assert values.placements == (Shard(axis) if axis in axes else Replicate(),)
            assert_quantized(whole(values), whole(scale), x, format)
    dist.destroy_process_group()


@pytest.mark.no_gpu
def test_each_rank_quantises_its_own_rows(tmp_path):
    on_two_ranks(worker, tmp_path / "store")
