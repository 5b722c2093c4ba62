"""Captured blocks under DDP and FSDP2, in two processes that gloo joins over loopback."""

import copy
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from ranks import on_two_ranks
from torch import nn

import normcupy.torch as nct


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)
        self.second, self.out = nn.RMSNorm(8, 1e-6), nn.Linear(8, 8)

    def forward(self, x):
        x = x + self.mix(self.first(x))
        return x + self.out(self.second(x))


def replicated(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        model(x).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    start = nn.Sequential(*(Block() for _ in range(4)))
    batches = torch.randn(3, 2, 5, 8)
    train(exact := copy.deepcopy(start).double(), batches.double())
    for wrap, patched_first in itertools.product((replicated, sharded), (True, False)):
        model = copy.deepcopy(start)
        report = nct.patch(model, blocks=True) if patched_first else None
        wrapped = wrap(model)
        report = report or nct.patch(wrapped, blocks=True)
        train(wrapped, batches[:, rank])
        for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
            whole = ours.full_tensor() if wrap is sharded else ours
            torch.testing.assert_close(whole, theirs.float(), rtol=1e-5, atol=1e-6)
        assert not [why for why in report.left.values() if "not captured" in why], report
        assert min(report.fused.values()) >= 12
        assert report.graphs <= 2  # the first block's input needs no gradient
    # If DDP were the group's last owner, freeing it could deadlock with gloo's threads.
    dist.barrier()


@pytest.mark.no_gpu
def test_ddp_and_fsdp(tmp_path):
    on_two_ranks(worker, tmp_path / "store")
