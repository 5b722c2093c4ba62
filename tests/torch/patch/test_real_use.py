"""Capture beside threads, other libraries' hooks and compilers, and what it tells its user."""

import contextlib
import copy
import gc
import logging
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import FAMILIES
from patching import (
    TOKENS,
    Stack,
    assert_all_captured,
    assert_near,
    assert_same_step,
    kinds_in,
    language_model,
    regions_run,
    trio,
)
from torch import nn

import normcupy.torch as nct
from normcupy._frameworks.torch import private
from normcupy.torch._patch import capture, family


def test_compiling_leaves_other_threads_alone(device, monkeypatch):
    def draw():
        seen.append((torch.rand(1, device=device).item(), random.random()))
        assert not torch.compiler.is_compiling()

    def rewrite_while_another_thread_draws(module, rewrite=capture.rewrite):
        pool.submit(draw).result()
        return rewrite(module)

    monkeypatch.setattr(capture, "rewrite", rewrite_while_another_thread_draws)
    model, _, report = trio(Stack(1).to(device))
    seen, x = [], torch.ones(2, 16, device=device)
    with ThreadPoolExecutor(1) as pool:
        model(x)
    draw()
    assert_all_captured(report)
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [3, 3]


@pytest.mark.no_gpu
def test_a_burst_of_first_requests_compiles_what_one_would():
    def generate(model):
        return model.generate(TOKENS, max_new_tokens=4, min_new_tokens=4, do_sample=False)

    def request(_):
        start.wait()
        return generate(model)

    model, plain, report = trio(language_model("llama").eval())
    start, expected = threading.Barrier(8), generate(plain)
    with ThreadPoolExecutor(8) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(request, range(8)))
    assert_all_captured(report)
    assert report.graphs <= 3 + 2  # a prompt, a first token and later ones; and the last norm


@pytest.mark.no_gpu
@torch.no_grad()
def test_asking_for_hidden_states_or_attentions_costs_later_calls_nothing():
    model, plain, report = trio(language_model("llama", attn_implementation="eager").eval())
    with regions_run() as before:
        model(TOKENS)
    for key in ("hidden_states", "attentions"):
        ours, theirs = (each(TOKENS, **{f"output_{key}": True})[key] for each in (model, plain))
        assert_near(torch.stack(ours), torch.stack(theirs), 1e-5)
        graphs = report.graphs
        with regions_run() as after:
            assert_near(model(TOKENS).logits, plain(TOKENS).logits, 1e-5)
        assert (after, report.graphs, report.left) == (before, graphs, {})


@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_goes_through_the_models_own_compiler():
    from torch.nn.attention.flex_attention import flex_attention

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    calls, compiled = [], torch.compile(flex_attention, backend=backend)
    model, plain, report = trio(Stack(2, lambda m, x, _: compiled(*[x[None, None]] * 3)[0, 0]))
    assert_near(model(x := torch.randn(8, 16)), plain(x), 1e-5)
    assert len(calls) == 4
    assert "flex attention" in report.left["layers.1"]
    assert "layernorm" in kinds_in([report.replaced["layers.1.first"]])


@pytest.mark.no_gpu
@pytest.mark.parametrize("feature", ["first block cache", "layer skip"])
@torch.no_grad()
def test_what_diffusers_looks_up_by_a_blocks_class(diffusers, feature):
    model, run = FAMILIES["flux"]()
    model, plain, report = trio(model.eval())
    for each in (model, plain):
        if feature == "layer skip":
            config = diffusers.LayerSkipConfig([1], "single_transformer_blocks")
            diffusers.hooks.apply_layer_skip(each, config)
        else:
            each.enable_cache(diffusers.FirstBlockCacheConfig())
    for _ in range(2):
        with model.cache_context("cond"), plain.cache_context("cond"):
            assert_near(run(model, 4), run(plain, 4), 1e-4)
        assert_all_captured(report)
        nct.unpatch(model)


@pytest.mark.no_gpu
@torch.no_grad()
def test_a_condition_on_a_length_that_changes():
    def attends(layer, x, cache):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=x.size(1) > 3)

    model, plain, report = trio(Stack(1, attends))
    for length in (5, 6, 7, 2):
        assert_near(model(x := torch.randn(2, length, 16)), plain(x), 1e-5)
        assert_all_captured(report)


@pytest.mark.no_gpu
@pytest.mark.parametrize("condition", ["torch.isfinite(x).all()", "len(x) < 4"])
def test_an_assertion_raises_its_own_error(condition):
    # pytest would rewrite an assertion in this file.
    exec(
        f"def extra(layer, x, cache):\n  assert {condition}, 'bad'\n  return x",
        scope := {"torch": torch},
    )
    model, _, report = trio(Stack(1, scope["extra"]))
    for rows in (2, 3):
        model(torch.ones(rows, 16))
    with pytest.raises(AssertionError, match="bad"):
        model(torch.full((5, 16), torch.nan))
    assert report.fused


def gather_only_within_hooks(model):
    """As ZeRO-3 does, each module has its weights only during its own passes."""

    def manage(module):
        whole = {each: each.data for each in module.parameters(recurse=False)}

        def gather(*_):
            module.gathered = getattr(module, "gathered", 0) + 1
            for parameter, values in whole.items():
                parameter.data = values

        def release(*_):
            for parameter in whole:
                parameter.data = parameter.new_empty(0)

        if whole:
            release()
            module.register_forward_pre_hook(gather)
            module.register_forward_hook(release)
            module.register_full_backward_pre_hook(gather)

    model.apply(manage)


@pytest.mark.parametrize("blocks", [False, True])
def test_weights_that_exist_only_within_their_modules_hooks(device, blocks):
    plain = language_model("llama").to(device)
    gather_only_within_hooks(model := copy.deepcopy(plain))
    report = nct.patch(model, blocks=blocks)
    for length in (7, 5):
        tokens = TOKENS[:, :length].to(device)
        with regions_run() as regions:
            assert_same_step(model, plain, lambda each, tokens=tokens: each(tokens).logits)
        assert (
            sorted(k for each in regions for k in kinds_in([each]))
            == ["rmsnorm"] * 5 + ["silu"] * 2
        )
    assert model.model.layers[0].mlp.up_proj.gathered == 4
    assert "silu" in kinds_in([report.replaced["model.layers.1.mlp"]])


@pytest.mark.no_gpu
def test_unpatch_frees_the_graphs():
    def live():
        gc.collect()
        return sum(isinstance(each, (torch.fx.Graph, capture.Graph)) for each in gc.get_objects())

    model, counts = Stack(1), []
    for _ in range(4):
        nct.patch(model)
        model(torch.randn(2, 16))
        nct.unpatch(model)
        counts.append(live())
    assert counts[-1] <= counts[0]


@pytest.mark.no_gpu
def test_the_report_and_the_log_follow_a_capture_that_is_lost(caplog):
    def hook(*_):
        return None

    caplog.set_level(logging.INFO, "normcupy")
    model, _, report = trio(Stack(4, lambda m, x, _: nn.functional.dropout(x, 1.0)))
    assert str(report).startswith("0 of 4 blocks are captured now. 4 will be tried")
    model(x := torch.randn(2, 16, requires_grad=True))
    with contextlib.ExitStack() as hooks:
        for layer in model.layers[1:]:
            hooks.enter_context(layer.up.register_forward_hook(hook))
        model(x), model(x)
        text = str(report)
    assert text.startswith("1 of 4 blocks are captured now.")
    assert report.replaced.keys().isdisjoint(report.left)
    place = f"{__file__}:{hook.__code__.co_firstlineno}"
    assert f"layers.[1-3] (Layer): not captured: its up has hooks ({place})" in text
    assert text.count("has hooks") == text.count("dropout") == 1
    assert "layers.[1-3].first" in text
    assert caplog.text.count("no longer captures") == 1

    model(torch.randn(3, 16, requires_grad=True))
    assert str(report).startswith("4 of 4 blocks are captured now.")
    assert ([*report.left], "layers.1.first" in report.replaced) == ([], False)
    assert "Recompiling layers.0 (Layer), because" in caplog.text
    assert "size mismatch at index 0" in caplog.text


@pytest.mark.no_gpu
@torch.no_grad()
def test_graphs_that_serve_only_once_count_toward_the_limit(monkeypatch):
    monkeypatch.setattr(family, "_MOST_ALIKE", 2)
    model, plain, report = trio(Stack(1, lambda layer, x, kind: x * kind.factor))
    for factor in range(4):
        kind = type("Settings", (), {"factor": factor})
        assert_near(model(x := torch.randn(2, 16), kind), plain(x, kind), 1e-5)
        del kind
        gc.collect()
    assert "keeps changing" in report.left["layers.0"]


@pytest.mark.no_gpu
@pytest.mark.parametrize("when", ["import", "trace", "afterwards"])
def test_a_torch_that_lacks_a_private_name_runs_the_models_own_code(monkeypatch, when):
    if when == "import":
        for name in ("torch._patch.block", "_frameworks.torch.private.capture"):
            monkeypatch.delitem(sys.modules, f"normcupy.{name}", raising=False)
        monkeypatch.delattr(torch._dynamo.utils, "CleanupManager")
    else:
        name = "translator_of" if when == "trace" else "CleanupManager"
        monkeypatch.setattr(private.capture, name, 0)
    model, plain, report = trio(Stack(1))
    assert torch.equal(model(x := torch.randn(2, 16)), plain(x))
    assert report.left
    assert not report.replaced
