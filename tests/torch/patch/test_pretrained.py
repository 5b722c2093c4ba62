"""Real weights, which have outliers that random ones lack. They are fetched from Hugging Face."""

import copy

import pytest
import torch
from patching import assert_near, regions_run, transformers, with_our_products
from recorder import Recorder

import normcupy.torch as nct
from examples import replayed_model

SMOLLM, FLAN, DINO = (
    "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "facebook/dinov2-small",
)  # fmt: skip


def fetched(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched: {error}")


def patched_and_plain(kind, name, device):
    model = fetched(kind, name, dtype=torch.float32).to(device)
    return model, copy.deepcopy(model), nct.patch(model, blocks=True)


def assert_fused(report):
    assert report.fused
    assert not [why for why in report.left.values() if "not captured" in why]


@pytest.mark.parametrize(
    ("kind", "name", "prompt", "answer"),
    [
        (transformers.AutoModelForCausalLM, SMOLLM, "The capital of France is", "Paris"),
        (transformers.AutoModelForSeq2SeqLM, FLAN, "Translate to German: The house.", "Haus"),
    ],
    ids=["smollm", "flan"],
)
def test_the_same_greedy_tokens(device, kind, name, prompt, answer):
    model, plain, report = patched_and_plain(kind, name, device)
    tokenizer = fetched(transformers.AutoTokenizer, name)
    given = tokenizer(prompt, return_tensors="pt").to(device)
    ours, theirs = (e.generate(**given, max_new_tokens=10, do_sample=False) for e in (model, plain))
    assert torch.equal(ours, theirs)
    assert answer in tokenizer.decode(ours[0])
    assert_fused(report)


def test_the_same_greedy_tokens_from_our_products(device, monkeypatch):
    with_our_products(monkeypatch)
    model, plain, _ = patched_and_plain(transformers.AutoModelForCausalLM, SMOLLM, device)
    given = fetched(transformers.AutoTokenizer, SMOLLM)("The capital of", return_tensors="pt")
    options = {**given.to(device), "max_new_tokens": 8, "do_sample": False}
    with regions_run() as regions:
        assert torch.equal(model.generate(**options), plain.generate(**options))
    assert {"RMSNorm + linear", "linear + add", "RMSNorm + linear + SwiGLU"} <= {*regions}


@torch.no_grad()
def test_the_same_features(device):
    model, plain, report = patched_and_plain(transformers.AutoModel, DINO, device)
    image = torch.arange(3 * 112 * 112.0, device=device).reshape(1, 3, 112, 112).div(37).sin()
    assert_near(model(image).last_hidden_state, plain(image).last_hidden_state, 1e-4)
    assert_fused(report)


def test_a_short_fine_tune_has_the_same_losses(device):
    model, plain, report = patched_and_plain(transformers.AutoModelForCausalLM, SMOLLM, device)
    tokenizer = fetched(transformers.AutoTokenizer, SMOLLM)
    texts = ["A fused kernel reads each row once and writes it once.", "Padding is left out."]
    batch, curves = tokenizer(texts, padding=True, return_tensors="pt").to(device), []
    labels = batch.input_ids.where(batch.attention_mask.bool(), -100)
    for each in (model.train(), plain.train()):
        optimizer, losses = torch.optim.SGD(each.parameters(), lr=2e-3), []
        for _ in range(4):
            losses.append(each(**batch, labels=labels, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach())
    assert curves[1][-1] < 0.9 * curves[1][0]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    assert report.fused["cross-entropy"] == 4
    assert_fused(report)


@pytest.mark.no_gpu
def test_the_example_replays_the_same_reply(monkeypatch, capsys):
    fetched(transformers.AutoConfig, SMOLLM)
    monkeypatch.setattr("sys.argv", ["replayed_model", "--tokens", "5"])
    with Recorder().installed("cpu") as recorder:
        replayed_model.main()
    plain, before, patched, after = capsys.readouterr().out.splitlines()[:4]
    assert "ms a token" in plain and "ms a token" in patched
    assert after == before
    assert recorder.replays == 2 + 4
