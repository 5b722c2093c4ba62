"""`patch(blocks=True)`: which graphs it compiles, and that a model's life goes on as unpatched."""

import copy
import gc
import io
import logging
import pickle
import weakref

import pytest
import torch
from patching import (
    TOKENS,
    Cache,
    Layer,
    Stack,
    assert_all_captured,
    assert_near,
    assert_same_step,
    kinds_in,
    language_model,
    scrambled,
    transformers,
    trio,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normcupy.torch as nct
from normcupy.torch._patch import capture, family
from normcupy.torch._patch import report as reporting


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_many_layers_and_sizes_take_few_graphs_and_change_no_setting(device):
    settings = torch._dynamo.config.get_config_copy(), torch.compiler.config.get_config_copy()
    model, plain, report = trio(Stack(12).to(device))
    assert report.replaced["layers.11"] == "captured at its first call"
    for shape in [(2, 5), *((batch, length) for batch in (3, 1, 4) for length in (6, 1, 7, 9))]:
        x = torch.randn(*shape, 16, device=device, requires_grad=True)
        assert_same_step(model, plain, lambda each, x=x: each(x))
    assert_all_captured(report)
    assert report.graphs <= 2 * 5  # for layers and the norm: the first size, then by sizes of 1
    assert settings == (
        torch._dynamo.config.get_config_copy(),
        torch.compiler.config.get_config_copy(),
    )


@pytest.mark.no_gpu
def test_the_report_counts_calls_and_pickles():
    model, _, report = trio(Stack())
    model(x := torch.randn(2, 16, requires_grad=True))
    once = report.fused
    model(x)
    assert once
    assert report.fused == {region: 2 * count for region, count in once.items()}
    assert list(report.replaced) == ["layers.0", "layers.1", "layers.2", "norm"]
    assert all(region in report.replaced["layers.1"] and region in str(report) for region in once)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def once_only(layer, x, cache):
    if not cache.is_updated.get(layer.layer_idx):
        cache.update(x, layer.layer_idx)
        cache.is_updated[layer.layer_idx] = True
    return x + cache.layers[layer.layer_idx].total


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("extra", "most_graphs"),
    [
        (lambda m, x, cache: x + cache.update(x, m.layer_idx), 1),
        (once_only, 2),
        (lambda m, x, cache: x + cache.update(x, m.layer_idx) / (m.layer_idx + 1), 1),
        (lambda m, x, cache: x + cache.update(x, max(m.layer_idx - 1, 0)), 4),
        (lambda m, x, cache: x + cache.update(x, 3 - m.layer_idx) * (2, 3, 5, 7)[m.layer_idx], 4),
    ],
    ids=["own", "once", "scaled", "previous", "mirrored"],
)
@torch.no_grad()
def test_each_layer_gets_the_cache_entry_that_it_asks_for(extra, most_graphs):
    model, plain, report = trio(Stack(4, extra))
    ours, theirs = Cache(4), Cache(4)
    entries = ours.layers
    for x in torch.randn(2, 3, 16):
        assert_near(model(x, ours), plain(x, theirs), 1e-5)
    assert ours.layers is entries
    assert ours.is_updated == theirs.is_updated
    torch.testing.assert_close(
        *([entry.total for entry in each.layers] for each in (ours, theirs)), rtol=1e-4, atol=1e-3
    )
    assert_all_captured(report)
    assert report.graphs <= most_graphs + 1  # and the last norm's


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate(device, cache):
    model, plain, report = trio(language_model(num_hidden_layers=10).to(device).eval())
    for length in (4, 6, 5):
        ours, theirs = (
            each.generate(
                TOKENS[:, :length].to(device), max_new_tokens=5, min_new_tokens=5,
                cache_implementation=cache, disable_compile=True, output_logits=True,
                return_dict_in_generate=True,
            )
            for each in (model, plain)
        )  # fmt: skip
        assert torch.equal(ours.sequences, theirs.sequences)
        assert_near(torch.stack(ours.logits), torch.stack(theirs.logits), 1e-4)
    assert_all_captured(report)
    assert report.graphs <= 5 + 3  # and the last norm's


@pytest.mark.no_gpu
@torch.no_grad()
def test_a_static_cache_is_marked_for_cuda_graphs_and_a_growing_one_works():
    model, plain, report = trio(language_model().eval())
    model(TOKENS, past_key_values=(cache := transformers.StaticCache(model.config, 9)))
    assert_all_captured(report)
    assert all(hasattr(layer.keys, "_dynamo_static_input_type") for layer in cache.layers)
    ours, theirs = (
        each(TOKENS, past_key_values=transformers.DynamicCache()).logits for each in (model, plain)
    )
    assert_near(ours, theirs, 1e-5)


@pytest.mark.no_gpu
@pytest.mark.parametrize("where", ["layers.1", "layers.1.first", "layers.1.up", "everywhere"])
def test_hooks_added_after_compiling_are_called(where):
    model, plain, report = trio(Stack())
    model(x := torch.randn(2, 16, requires_grad=True))
    calls, handles = [], []

    def hook(module, args, output):
        calls.append(type(module).__name__)
        return output * 2

    if where == "everywhere":
        handles = [nn.modules.module.register_module_forward_hook(hook)]
    else:
        handles = [each.get_submodule(where).register_forward_hook(hook) for each in (model, plain)]
    try:
        assert_same_step(model, plain, lambda each: each(x))
    finally:
        for handle in handles:
            handle.remove()
    assert calls
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    assert ("has hooks" in report.left.get("layers.1", "")) == (where != "layers.1")
    graphs = report.graphs
    assert_same_step(model, plain, lambda each: each(x))
    assert_all_captured(report)
    assert report.graphs == graphs


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("kind", "options", "gradients"),
    [
        ("forward_pre", {"with_kwargs": True}, False),
        ("forward", {"with_kwargs": True}, False),
        ("full_backward", {}, True),
        ("full_backward_pre", {}, True),
    ],
)
def test_every_kind_of_hook_is_noticed(kind, options, gradients):
    model, _, _ = trio(Stack(1))
    x, calls = torch.randn(2, 16, requires_grad=True), []
    with torch.set_grad_enabled(gradients):
        model(x)
        getattr(model.layers[0].up, f"register_{kind}_hook")(lambda *_: calls.append(1), **options)
        y = model(x)
    if gradients:
        y.sum().backward()
    assert calls == [1]


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.layers[0].second.requires_grad_(False),
        lambda model: setattr(model.layers[0].first, "eps", 0.5),
        lambda model: setattr(model.layers[0], "second", nn.LayerNorm(16)),
        lambda model: setattr(model.layers[0].up, "forward", torch.tanh),
        lambda model: torch.compiler.reset(),
    ],
    ids=["dtype", "frozen", "eps", "child", "forward", "reset"],
)
def test_a_change_after_compiling_takes_effect(change):
    def cast_like_the_weight(layer, x, cache):
        return x.to(layer.up.weight.dtype) * (2 if layer.second.weight.requires_grad else 3)

    model, plain, report = trio(Stack(1, cast_like_the_weight))
    model(x := torch.randn(2, 16))
    change(model), change(plain)
    before = sum(report.fused.values())
    assert_same_step(model, plain, lambda each: each(x.to(each.norm.weight.dtype)))
    assert sum(report.fused.values()) > before or "forward" in report.left["layers.0"]


@pytest.mark.no_gpu
@pytest.mark.parametrize("kind", [Layer, nn.Linear, nn.RMSNorm])
def test_a_class_that_gets_another_forward(monkeypatch, kind):
    model, plain, report = trio(Stack(1))
    model(x := torch.randn(2, 16))
    graphs = report.graphs
    monkeypatch.setattr(kind, "forward", lambda self, x, cache=None: x.tanh())
    assert_same_step(model, plain, lambda each: each(x))
    assert report.graphs > graphs


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_sizes_that_change(device, reentrant):
    model, plain, report = trio(Stack().to(device))
    model.checkpointing = reentrant
    short, long = (torch.randn(n, 16, device=device, requires_grad=True) for n in (3, 5))
    assert_same_step(model, plain, lambda each: torch.cat([each(short), each(long)]))
    assert_all_captured(report)


def test_transformers_checkpointing_under_autocast(device):
    model, plain, report = trio(language_model("llama").to(device).train())
    model.gradient_checkpointing_enable()
    run = torch.autocast(device, torch.bfloat16)(lambda each: each(TOKENS.to(device)).logits)
    assert_same_step(model, plain, run, 4e-2)
    assert_all_captured(report)


def test_a_block_that_checkpoints_its_parts_has_those_captured(device, diffusers):
    from diffusers.models.autoencoders.vae import Decoder

    model, plain, report = trio(Decoder(4, 3, block_out_channels=(32,)).to(device))
    for module in model.modules():
        module.gradient_checkpointing = True
        module._gradient_checkpointing_func = lambda *args: checkpoint(*args, use_reentrant=False)
    z = torch.randn(2, 4, 6, 5, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_step(model, plain, lambda each: each(z))
    assert "checkpoints its parts" in report.left[""]
    assert "groupnorm" in kinds_in([report.replaced["up_blocks.0.resnets.0"]])


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora(device, patched_first):
    peft = pytest.importorskip("peft")
    model = scrambled(language_model("llama")).to(device)
    if patched_first:
        report = nct.patch(model, blocks=True)
        model(TOKENS.to(device))
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    nct.unpatch(plain := copy.deepcopy(model))
    if not patched_first:
        report = nct.patch(model, blocks=True)
    assert_same_step(model, plain, lambda each: each(TOKENS.to(device)).logits)
    with model.disable_adapter(), plain.disable_adapter():
        assert_near(*(each(TOKENS.to(device)).logits for each in (model, plain)), 1e-4)
    assert_all_captured(report)


@pytest.mark.no_gpu
def test_copies_saving_and_unpatch():
    model, plain, report = trio(Stack())
    model(x := torch.randn(2, 16))
    twin, runs = copy.deepcopy(model), report.fused
    for each in (twin, plain):
        nn.init.ones_(each.layers[1].second.weight)
    assert_same_step(twin, plain, lambda each: each(x))
    assert type(twin.layers[0]) is type(model.layers[0]) is not Layer
    assert report.fused == runs

    torch.save(twin, saved := io.BytesIO())
    assert b"normcupy" not in saved.getvalue()
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(x), plain(x))
    nct.unpatch(twin)
    assert [*map(type, twin.modules())] == [*map(type, plain.modules())]
    assert not any("normcupy" in key for module in twin.modules() for key in vars(module))


@pytest.mark.no_gpu
def test_a_dropped_model_is_freed():
    model, _, report = trio(Stack())
    model(x := torch.randn(2, 16))
    alive = [weakref.ref(each) for each in (x, *model.parameters())]
    del model, x
    gc.collect()
    assert_all_captured(report)
    assert not [each() for each in alive if each() is not None]


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.export.export(model, (x,), strict=False).module(),
        lambda model, x: torch.vmap(model),
        lambda model, x: lambda x: torch.func.vjp(model, x)[0],
        lambda model, x: lambda x: torch.func.jvp(model, (x,), (x,))[0],
    ],
    ids=["compile", "strict", "non-strict", "vmap", "vjp", "jvp"],
)
def test_other_tracers_take_a_patched_model(wrap):
    model, plain, report = trio(Stack())
    model(x := torch.randn(2, 16))
    graphs = report.graphs
    assert_near(wrap(model, x)(x), plain(x), 1e-5)
    assert report.graphs == graphs


@pytest.mark.no_gpu
def test_a_dispatch_mode_sees_every_op():
    model, plain, _ = trio(Stack())
    model(x := torch.randn(2, 16))
    counts = []
    for each in (model, plain):
        with FlopCounterMode(display=False) as counter:
            each(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.no_gpu
def test_code_that_cannot_be_captured_runs_once_a_call_and_is_reported(monkeypatch):
    def depends_on_data(layer, x, cache):
        seen.append(layer.layer_idx)
        return x * 2 if x.sum() > 0 else x

    compiles, graph = [], family.Graph
    monkeypatch.setattr(family, "Graph", lambda name, *a: compiles.append(name) or graph(name, *a))
    seen, x = [], torch.randn(2, 16, requires_grad=True)
    model, plain, report = trio(Stack(3, depends_on_data))
    for _ in range(2):
        assert_same_step(model, plain, lambda each: each(x))
    assert seen == [0, 1, 2] * 4
    assert sum(name.startswith("Layer_") for name in compiles) == 1
    assert "depends_on_data" in report.left["layers.2"]


@pytest.mark.no_gpu
def test_a_long_loop_is_not_unrolled(monkeypatch):
    def scan(layer, x, cache):
        return torch.stack([x[: step + 1].mean(0) for step in range(len(x))])

    monkeypatch.setattr(capture, "_MOST_NODES", 100)
    model, plain, report = trio(Stack(2, scan))
    x = torch.randn(500, 16)
    assert_same_step(model, plain, lambda each: each(x))
    assert "more than 100 ops" in report.left["layers.1"]
    assert not torch.compiler.is_compiling()
    assert torch.equal(torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(x), x + 1)


@pytest.mark.no_gpu
def test_a_fault_in_the_rewriter_is_reported(monkeypatch):
    monkeypatch.setattr(capture, "rewrite", lambda graph: 1 / 0)
    model, plain, report = trio(Stack())
    x = torch.randn(2, 16)
    assert_same_step(model, plain, lambda each: each(x))
    assert "rewriting its graph raised ZeroDivisionError" in report.left["layers.0"]


@pytest.mark.no_gpu
def test_bad_input_raises_as_unpatched_and_spoils_nothing():
    def looks_up(layer, x, cache):
        return x[cache]

    model, plain, report = trio(Stack(2, looks_up))
    x, rows = torch.randn(3, 16), torch.tensor([2, 1, 0])
    with pytest.raises(RuntimeError) as raised:
        model(torch.randn(3, 7), rows)
    assert type(raised.value) is RuntimeError
    with pytest.raises(IndexError):  # only when the graph runs
        model(x, rows + 5)
    report.left.clear()
    assert_same_step(model, plain, lambda each: each(x, rows))
    assert_all_captured(report)


@pytest.mark.no_gpu
@torch.no_grad()
def test_a_block_that_keeps_changing_stops_compiling_and_warns_once(monkeypatch, caplog):
    monkeypatch.setattr(family, "_MOST_ALIKE", 2)
    model, plain, report = trio(Stack(1, lambda layer, x, cache: x * len(cache)))
    for text in ("a", "ab", "abc", "a", "abcd"):
        assert_near(model(x := torch.randn(2, 16), text), plain(x, text), 1e-5)
    assert "keeps changing" in report.left["layers.0"]
    assert "kwargs['cache'] == 'ab', at " in report.left["layers.0"]
    assert caplog.text.count("no longer captures layers.0") == 1
    assert "layernorm" in kinds_in([report.replaced["layers.0.first"]])


@pytest.mark.no_gpu
@pytest.mark.parametrize(("moment", "notices"), [(0.0, 1), (600.0, 0)])
def test_a_slow_first_call_says_so_once(monkeypatch, caplog, moment, notices):
    monkeypatch.setattr(reporting, "_FIRST_NOTICE", moment)
    model, _, report = trio(Stack(2))
    with caplog.at_level(logging.WARNING, "normcupy"):
        model(torch.randn(2, 16))
    assert report.graphs == 3
    assert caplog.text.count("is compiling") == notices


@pytest.mark.no_gpu
def test_which_modules_are_blocks(diffusers):
    def captured(model):
        report = nct.patch(model, blocks=True)
        return [name for name in report.replaced if "norm" not in name]

    with torch.device("meta"):
        assert captured(language_model()) == ["model.layers.0", "model.layers.1"]
        assert captured(diffusers.AutoencoderKL()) == ["encoder", "decoder"]
        deep = captured(diffusers.UNet2DConditionModel(transformer_layers_per_block=(1, 10, 1, 1)))
    assert {"down_blocks.0", "down_blocks.1.resnets.0"} <= set(deep)
    assert "down_blocks.1.attentions.0.transformer_blocks.9" in deep


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_one_token_attends_under_a_mask_that_may_hide_everything(device, dtype):
    class Attention(nn.Sequential):
        def forward(self, q, k, v, mask):
            return nn.functional.scaled_dot_product_attention(self[0](q), k, v, attn_mask=mask)

    model, plain, report = trio(Attention(nn.RMSNorm(64)).to(device, dtype))
    q, k, v = (torch.randn(3, 4, n, 64, device=device, dtype=dtype) for n in (1, 128, 128))
    mask = (torch.arange(128) < torch.tensor([128, 37, 0])[:, None]).to(device)[:, None, None]
    exact = plain.double()(q.double(), k.double(), v.double(), mask)
    assert not exact[2].any()
    assert_near(model(q, k, v, mask), exact.to(dtype), 2e-2 if dtype == torch.bfloat16 else 1e-5)
    assert_all_captured(report)


@pytest.mark.parametrize("reads_length", [False, True])
@torch.no_grad()
def test_a_token_is_written_where_the_cache_ended(device, reads_length):
    def append(layer, x, cache):
        keys, length = cache
        position = torch.arange(1, device=x.device) + length
        length.add_(1)
        keys.index_copy_(0, position, x * length[None] if reads_length else x)
        return x + keys.sum(0)

    model, plain, report = trio(Stack(2, append).to(device))
    ours, theirs = (
        (torch.zeros(6, 16, device=device), torch.tensor(1, device=device)) for _ in range(2)
    )
    for x in torch.randn(2, 1, 16, device=device):
        assert_near(model(x, ours), plain(x, theirs), 1e-5)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert_all_captured(report)
