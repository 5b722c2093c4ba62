import copy
import inspect
import io

import pytest
import torch
from patching import (
    FAMILIES,
    STEPWISE,
    TANH,
    TOKENS,
    Launches,
    assert_near,
    assert_patch_changes_nothing,
    norm_class,
    scrambled,
    small_model,
    transformers,
)
from torch import nn

import normcupy.torch as nct


@pytest.mark.parametrize("family", FAMILIES)
def test_language_models(device, family):
    model = small_model(family).to(device)
    report = assert_patch_changes_nothing(model, lambda model: model(TOKENS.to(device)).logits)
    assert set(report.replaced.values()) == FAMILIES[family][1]
    assert not report.left


@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits(device, autocast):
    model = small_model("qwen3").to(device, torch.float32 if autocast else torch.bfloat16)

    def run(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return model(TOKENS.to(device)).logits

    assert_patch_changes_nothing(model, run, tolerance=3e-2)


def test_t5_in_training_with_dropout(device):
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2,
        feed_forward_proj="gated-gelu", decoder_start_token_id=0,
    )  # fmt: skip
    model = scrambled(transformers.T5ForConditionalGeneration(config)).to(device).train()
    tokens = TOKENS.to(device)
    report = assert_patch_changes_nothing(model, lambda model: model(tokens, labels=tokens).logits)
    assert set(report.replaced.values()) == {STEPWISE, TANH}
    mlp = model.encoder.block[0].layer[1].DenseReluDense.half()
    mlp.wo.float()
    assert mlp(torch.ones(1, 32, device=device).half()).dtype == torch.float32


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma3n", "olmo2", "t5"])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_familys_rounding_and_result_dtype(device, family, weight_dtype):
    module = scrambled(norm_class(family, "T5LayerNorm" if family == "t5" else "RMSNorm")(256))
    module.to(device, weight_dtype)
    x = torch.randn(64, 256, device=device).bfloat16()
    before = module(x)
    assert nct.patch(module).replaced
    assert module(x).dtype == before.dtype
    if before.dtype == torch.bfloat16:
        assert (module(x) == before).float().mean() > 0.99
    assert_near(module(x), before, 4e-3)


@pytest.mark.parametrize(
    ("family", "position"), [("qwen3_next", "after"), ("mamba2", "before"), ("zamba2", "before")]
)
def test_gated_norms(device, family, position):
    kind = norm_class(family, "RMSNormGated")
    module = scrambled(
        kind(32, 8) if "group_size" in kind.__init__.__code__.co_varnames else kind(32)
    )
    x, gate = torch.randn(2, 5, 32, device=device)
    report = assert_patch_changes_nothing(module.to(device), lambda module: module(x, gate))
    assert f"gate {position}" in report.replaced[""]


def test_a_channels_first_norm(device):
    module = scrambled(norm_class("convnext", "ConvNextLayerNorm")(6, data_format="channels_first"))
    x = torch.randn(2, 6, 6, 6, device=device)
    report = assert_patch_changes_nothing(module.to(device), lambda module: module(x))
    assert "over channels" in report.replaced[""]


def test_an_mlp_with_another_activation_is_left():
    model = small_model("llama")
    model.model.layers[0].mlp.act_fn = nn.Mish()
    assert list(nct.patch(model).left) == ["model.layers.0.mlp"]


def test_what_worked_on_torchs_modules_still_does():
    layer, group = nn.LayerNorm(8), nn.GroupNorm(2, 8)
    nct.patch(nn.Sequential(layer, group))
    jagged = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    assert layer(jagged).is_nested
    assert group(torch.randn(2, 5, 8).transpose(1, 2)).is_contiguous()
    assert list(inspect.signature(layer.forward).parameters) == ["input"]


def test_hooks_still_run():
    model = small_model("llama")
    nct.patch(model)
    layer, seen = model.model.layers[0], []
    for module in (layer.mlp.act_fn, layer.mlp, layer.input_layernorm):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    with Launches() as launches:
        model(TOKENS)
    assert seen == [layer.input_layernorm, layer.mlp.act_fn, layer.mlp]
    assert launches.names.count("gated") == 1  # the other layer's


def test_copying_saving_and_unpatching():
    with torch.device("meta"):
        assert len(nct.patch(small_model("llama")).replaced) == 7
    model = small_model("llama")
    before = model(TOKENS).logits
    assert nct.patch(model) == nct.patch(model)

    duplicate = copy.deepcopy(model)
    nn.init.zeros_(duplicate.model.norm.weight)
    with Launches() as launches:
        assert not duplicate(TOKENS).logits.any()
    assert launches.names

    saved = io.BytesIO()
    torch.save(model.model.layers[0].mlp, saved)
    assert b"normcupy" not in saved.getvalue()
    assert nct.patch(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)).replaced

    nct.unpatch(model)
    assert torch.equal(model(TOKENS).logits, before)
    assert not any("forward" in vars(module) for module in model.modules())


def assert_compiles_whole(model, run, ours=False):
    """Only GroupNorm stays `ours`, since Inductor does as well on the rest."""
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_near(run(compiled), run(model), 1e-3)
    assert ("call_in_graph" in graphs[0].code) == ours


def test_a_patched_model_compiles(device):
    model = small_model("gemma2").to(device)
    nct.patch(model)
    assert_compiles_whole(model, lambda model: model(TOKENS.to(device), use_cache=False).logits)


def test_a_vae(device, diffusers):
    vae = scrambled(diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)).to(device)
    latents = torch.randn(2, 4, 6, 6, device=device)
    report = assert_patch_changes_nothing(vae.decoder, lambda decoder: decoder(latents))
    assert report.replaced["mid_block.resnets.0"] == "group_norm(activation=silu) twice"
    assert not report.left
    assert_compiles_whole(vae.decoder, lambda decoder: decoder(latents), ours=True)


@pytest.mark.parametrize("time_embedding", ["default", "scale_shift"])
def test_a_unet(device, diffusers, time_embedding):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, cross_attention_dim=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), resnet_time_scale_shift=time_embedding,
    )  # fmt: skip
    inputs = [
        tensor.to(device)
        for tensor in (torch.randn(2, 4, 8, 8), torch.tensor([3, 700]), torch.randn(2, 3, 8))
    ]
    report = assert_patch_changes_nothing(
        scrambled(unet).to(device), lambda unet: unet(*inputs).sample
    )
    assert set(report.replaced.values()) == {
        "group_norm",
        "layer_norm",
        "geglu(approximate=none, packing=up_gate)",
        "group_norm(activation=silu, with the time embedding) twice",
    }
    assert not report.left

    block, seen = unet.down_blocks[0].resnets[0], []
    for module in (block.conv1, block.norm2):
        module.register_forward_hook(lambda module, *_: seen.append(module))
        unet(*inputs)
    assert seen == [block.conv1, block.conv1, block.norm2]


@pytest.mark.parametrize("kind", ["Zero", "ZeroSingle", "Continuous", "", "DiT"])
def test_adaptive_layer_norms(device, diffusers, kind):
    from diffusers.models import normalization as layers

    x, condition = torch.randn(2, 5, 16, device=device), torch.randn(2, 16, device=device)
    labels = torch.tensor([1, 2], device=device)
    module, arguments, keywords = {
        "Zero": lambda: (layers.AdaLayerNormZero(16), (), {"emb": condition}),
        "ZeroSingle": lambda: (layers.AdaLayerNormZeroSingle(16), (), {"emb": condition}),
        "Continuous": lambda: (layers.AdaLayerNormContinuous(16, 16, False), (condition,), {}),
        "": lambda: (layers.AdaLayerNorm(16, chunk_dim=1), (), {"temb": condition}),
        "DiT": lambda: (
            layers.AdaLayerNormZero(16, 4).eval(),
            (labels, labels),
            {"hidden_dtype": x.dtype},
        ),
    }[kind]()

    def run(module):
        result = module(x, *arguments, **keywords)
        return torch.cat([t.flatten() for t in result]) if isinstance(result, tuple) else result

    report = assert_patch_changes_nothing(module.to(device), run)
    assert report.replaced[""] == "layer_norm with its modulation"
    assert_compiles_whole(module, run)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_pretrained_models_say_the_same(name, loader):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    tokens = tokenizer(
        "Answer the question: the capital of France is", return_tensors="pt"
    ).input_ids

    def text():
        return tokenizer.decode(model.generate(tokens, max_new_tokens=10, do_sample=False)[0])

    before = text()
    report = assert_patch_changes_nothing(
        model, lambda model: model(tokens, labels=tokens).logits / 30
    )
    assert text() == before
    assert len(report.replaced) > 50
    assert not report.left
