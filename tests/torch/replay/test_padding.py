"""A training step on padded batches seldom waits for the GPU, and computes what it always did."""

import copy

import pytest
import torch
from families import FAMILIES
from patching import assert_near, gradients, language_model
from torch.utils.checkpoint import checkpoint

import normcupy.torch as nct


def batch(device, is_padded):
    tokens = torch.randint(3, 60, (2, 9), device=device)
    mask = torch.ones_like(tokens)
    mask[1, 6:] = not is_padded
    return {"input_ids": tokens, "attention_mask": mask}


def twins(model, device):
    for module in model.to(device).train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    plain = copy.deepcopy(model)
    nct.patch(model, cuda_graphs=True)
    return model, plain


def assert_same_steps(models, device, call):
    # The fourth batch is the first that has no padding, and is taken to have some.
    for is_padded in (True, True, True, False, False, True, False, False):
        inputs, outcomes = batch(device, is_padded), []
        for model in models:
            model.zero_grad()
            (y := call(model, inputs)).sin().sum().backward()
            outcomes.append((y, gradients(model)))
        for ours, theirs in zip(*outcomes, strict=True):
            assert_near(ours, theirs, 1e-4)


def hidden_states(model, inputs, **more):
    return model(**inputs, use_cache=False, **more)[0]


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert", "modernbert"])
def test_a_batch_with_no_padding_among_padded_ones(device, recorder, family):
    assert_same_steps(twins(FAMILIES[family]()[0], device), device, hidden_states)


def test_attention_that_is_causal_only_by_its_mask(device, recorder):
    model = language_model("llama")
    model.model.layers[1].self_attn.is_causal = False
    assert_same_steps(twins(model, device), device, hidden_states)


def test_a_call_that_chooses_its_own_causality(device, recorder):
    models = twins(FAMILIES["bert"]()[0], device)
    assert_same_steps(models, device, lambda *given: hidden_states(*given, is_causal=True))


def test_a_checkpoint_around_the_whole_model(device, recorder):
    def call(*given):
        return checkpoint(hidden_states, *given, use_reentrant=False)

    assert_same_steps(twins(language_model("llama"), device), device, call)


def test_it_asks_ever_less_often_and_notices_when_the_padding_ends(device, recorder, monkeypatch):
    model, _ = twins(language_model("llama"), device)
    masks, questions, answer = [], [], torch.Tensor.__bool__
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"] is not None), with_kwargs=True
    )

    def asked(tensor):
        questions.append(len(masks))
        return answer(tensor)

    monkeypatch.setattr(torch.Tensor, "__bool__", asked)
    for step in range(16):
        hidden_states(model, batch(device, step < 10)).sum().backward()
    assert sorted({*questions}) == [0, 2, 6, 14, 15]
    assert masks == [True] * 14 + [False] * 2
