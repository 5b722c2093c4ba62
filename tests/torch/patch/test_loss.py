"""A transformers model's own loss."""

import copy
import functools
import pickle

import pytest
import torch
from patching import (
    TOKENS,
    assert_near,
    assert_same_step,
    language_model,
    regions_run,
    transformers,
    trio,
)

import normcupy.torch as nct
from normcupy.torch._rewrite.graph import tensors


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(tensors, "_LARGE", 0)


def only_the_loss(device="cpu"):
    model = language_model("llama", num_hidden_layers=1).to(device)
    plain = copy.deepcopy(model)
    return model, plain, nct.patch(model, exclude="model")


def loss_of(model):
    return model(TOKENS, labels=TOKENS).loss


def test_the_loss_is_fused_and_the_logits_keep_their_gradient(device):
    model, plain, report = trio(language_model("llama").to(device))
    found, tokens = [], TOKENS.to(device)
    for each in (model, plain):
        outputs = each(tokens, labels=tokens)
        outputs.logits.retain_grad()
        (outputs.loss + outputs.logits.square().mean()).backward()
        found.append((outputs.loss, outputs.logits, outputs.logits.grad, each.lm_head.weight.grad))
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs, 1e-4)
    assert report.replaced["loss_function"] == "cross-entropy"


@pytest.mark.parametrize("count", [int, torch.tensor])
def test_counts_shifted_labels_and_lengths(count):
    model, plain, report = only_the_loss()
    for length in range(3, 8):
        tokens = TOKENS[:, :length].clone()
        given = {"shift_labels": tokens.flip(1), "num_items_in_batch": count(length + 2)}
        assert_same_step(model, plain, lambda m, t=tokens, g=given: m(t, labels=t, **g).loss)
    assert (report.graphs, report.fused) == (2, {"cross-entropy": 5})


def test_a_users_function_means_what_it_says():
    model, plain, report = only_the_loss()
    loss_of(model)
    for each in (model, plain):
        usual = each.loss_function
        each.loss_function = lambda usual=usual, **given: 3 * usual(**given)
    assert_same_step(model, plain, loss_of)
    assert report.fused["cross-entropy"] == 2
    model.loss_function = plain.loss_function = lambda logits, **_: (
        logits.sum() * logits.max().item()
    )
    assert_same_step(model, plain, loss_of)


def test_copies_pickles_and_unpatching(tmp_path):
    model, plain, _ = only_the_loss()
    with regions_run() as regions:
        assert_same_step(copy.deepcopy(model), plain, loss_of)
    assert regions == ["cross-entropy"]
    assert b"normcupy" not in (stored := pickle.dumps(model))
    assert type(pickle.loads(stored)) is type(plain)
    model.save_pretrained(tmp_path)
    assert type(plain).from_pretrained(tmp_path).config.architectures == ["LlamaForCausalLM"]
    nct.patch(model, exclude="model")
    nct.unpatch(model)
    assert (type(model), model.loss_function) == (type(plain), plain.loss_function)


def test_a_loss_that_is_built_on_the_models_own_pickles_and_compiles():
    model, plain, report = only_the_loss()
    for each in (model, plain):
        each.loss_function = functools.partial(each.loss_function, ignore_index=int(TOKENS[0, 1]))
    assert model.loss_function.keywords == plain.loss_function.keywords
    stored = pickle.dumps(model)
    assert b"normcupy" not in stored
    for each in (model, pickle.loads(stored), copy.deepcopy(model)):
        assert_same_step(each, plain, loss_of)
    assert report.fused == {"cross-entropy": 1}
    assert_same_step(torch.compile(model, backend="eager", fullgraph=True), plain, loss_of)


def test_torch_compile_sees_the_models_own_loss():
    model, plain, report = only_the_loss()
    assert_same_step(torch.compile(model, backend="eager", fullgraph=True), plain, loss_of)
    assert not report.graphs


def inline(family, device="cpu"):
    """A model whose `forward` calls CrossEntropyLoss itself, with only that loss patched."""
    torch.manual_seed(0)
    if family == "bert":
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=64, hidden_size=16, **sizes)
        model = transformers.BertForMaskedLM(config)
    else:
        sizes = {"d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 1, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=64, **sizes)
        )
    plain = copy.deepcopy(model.to(device).eval())
    return model, plain, nct.patch(model, exclude=[name for name, _ in model.named_children()])


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_loss_that_forward_spells_out(family, device):
    model, plain, report = inline(family, device)
    given = []
    for each in model.children():
        each.register_forward_pre_hook(lambda _, *call: given.append(call), with_kwargs=True)
    for length in (7, 4, 5):
        tokens = TOKENS[:, :length].contiguous().to(device)
        labels = tokens.where(tokens % 3 > 0, -100)
        assert_same_step(model, plain, lambda m, t=tokens, y=labels: m(t, labels=y).loss)
    assert report.fused == {"cross-entropy": 3}
    tensors = [each for args, kwargs in given for each in (*args, *kwargs.values())]
    assert {type(each) for each in tensors if torch.is_tensor(each)} == {torch.Tensor}


def test_a_wrapper_in_the_place_of_cross_entropy_runs_once(monkeypatch):
    model, plain, _ = inline("bert")
    own = torch.nn.functional.cross_entropy
    monkeypatch.setattr(
        torch.nn.functional, "cross_entropy", lambda z, *rest, **kept: own(z * 9, *rest, **kept)
    )
    assert_same_step(model, plain, loss_of)


def test_a_model_with_an_inline_loss_compiles_pickles_and_generates():
    model, plain, report = inline("t5")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    # torch 2.11 cannot trace the making of T5's cache.
    assert_same_step(compiled, plain, lambda m: m(TOKENS, labels=TOKENS, use_cache=False).loss)
    assert not report.graphs
    assert type(pickle.loads(pickle.dumps(model))) is type(plain)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=2) for each in (model, plain)))
    with pytest.raises(ValueError, match="batch_size"):
        inline("bert")[0](TOKENS, labels=TOKENS[:1])
