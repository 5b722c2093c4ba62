"""Replayed models under Trainer and DDP."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from patching import Stack, language_model, transformers
from ranks import on_two_ranks
from recorder import Recorder

import normcupy.torch as nct


def test_trainer_accumulates_evaluates_saves_and_resumes(device, recorder, tmp_path):
    pytest.importorskip("accelerate")
    torch.manual_seed(0)
    start = language_model("llama")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 64, (24, 9))]

    def train(folder, is_replayed, **resuming):
        model = copy.deepcopy(start)
        if is_replayed:
            nct.patch(model, cuda_graphs=True)
        arguments = transformers.TrainingArguments(
            tmp_path / folder, per_device_train_batch_size=2, per_device_eval_batch_size=2,
            gradient_accumulation_steps=2, max_steps=6, optim="sgd", learning_rate=0.5,
            use_cpu=device == "cpu", save_steps=3, eval_strategy="steps", eval_steps=2,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:6])
        trainer.train(**resuming)
        losses = [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]
        return losses, model.state_dict()

    theirs, ours = train("plain", False), train("ours", True)
    assert recorder.replays > 50
    resumed = train("resumed", True, resume_from_checkpoint=str(tmp_path / "ours/checkpoint-3"))
    torch.testing.assert_close([ours, resumed], [theirs, theirs], rtol=1e-4, atol=1e-5)


def _train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        model(x).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def _worker(rank, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, batches = Stack().to(device), torch.randn(5, 2, 20, 16, device=device)
    _train(exact := copy.deepcopy(model).double(), batches.double())
    with Recorder().installed(device) as recorder:
        nct.patch(model, cuda_graphs=True)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        _train(wrapped, batches[:, rank])
    torch.testing.assert_close([*model.parameters()], [each.float() for each in exact.parameters()])
    assert recorder.replays == 4 * 3 * 2
    # If DDP were the group's last owner, freeing it could deadlock with gloo's threads.
    dist.barrier()


def test_ddp(device, tmp_path):
    on_two_ranks(_worker, tmp_path / "store", device)
