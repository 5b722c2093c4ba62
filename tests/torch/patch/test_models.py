"""`patch(blocks=False)` on the models and layers of transformers and diffusers."""

import copy
import inspect
import io

import pytest
import torch
from eager import our_masks
from patching import (
    FAMILIES,
    TOKENS,
    assert_near,
    assert_patch_changes_nothing,
    kinds_in,
    norm_class,
    regions_run,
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
    assert kinds_in(report.fused) == FAMILIES[family][1]
    assert all(kinds_in([text]) for text in report.replaced.values()), report
    assert not report.left


@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits(device, autocast):
    model = small_model("qwen3").to(device, torch.float32 if autocast else torch.bfloat16)

    def run(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return model(TOKENS.to(device)).logits

    assert_patch_changes_nothing(model, run, tolerance=3e-2)


@our_masks()
def test_t5_in_training_with_dropout(device):
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2,
        feed_forward_proj="gated-gelu", decoder_start_token_id=0,
    )  # fmt: skip
    model = scrambled(transformers.T5ForConditionalGeneration(config)).to(device).train()
    tokens = TOKENS.to(device)
    report = assert_patch_changes_nothing(model, lambda model: model(tokens, labels=tokens).logits)
    assert kinds_in(report.fused) == {"rmsnorm", "gelu"}
    mlp = model.encoder.block[0].layer[1].DenseReluDense.half()
    mlp.wo.float()
    assert mlp(torch.ones(1, 32, device=device).half()).dtype == torch.float32


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma3n", "olmo2", "t5"])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_familys_result_dtype_and_accuracy(device, family, weight_dtype):
    module = scrambled(norm_class(family, "T5LayerNorm" if family == "t5" else "RMSNorm")(256))
    module.to(device, weight_dtype)
    x = torch.randn(64, 256, device=device).bfloat16()
    before, exact = module(x), copy.deepcopy(module).double()(x.double())
    report = nct.patch(module, blocks=False)
    assert module(x).dtype == before.dtype
    if before.dtype == torch.bfloat16:
        assert (module(x) - exact).norm() <= 1.01 * (before - exact).norm()
    else:
        assert_near(module(x), before, 4e-3)
    assert kinds_in(report.fused) == {"rmsnorm"}


@pytest.mark.parametrize("family", ["qwen3_next", "mamba2", "zamba2"])
def test_gated_norms(device, family):
    kind = norm_class(family, "RMSNormGated")
    module = scrambled(
        kind(32, 8) if "group_size" in kind.__init__.__code__.co_varnames else kind(32)
    )
    x, gate = torch.randn(2, 5, 32, device=device)
    report = assert_patch_changes_nothing(module.to(device), lambda module: module(x, gate))
    assert kinds_in(report.fused) == {"rmsnorm", "silu"}
    assert len(report.fused) == 1


def test_a_channels_first_norm(device):
    module = scrambled(norm_class("convnext", "ConvNextLayerNorm")(6, data_format="channels_first"))
    x = torch.randn(2, 6, 6, 6, device=device)
    report = assert_patch_changes_nothing(module.to(device), lambda module: module(x))
    assert kinds_in(report.fused) == {"layernorm"}


def test_what_worked_on_torchs_modules_still_does():
    layer, group = nn.LayerNorm(8), nn.GroupNorm(2, 8)
    nct.patch(nn.Sequential(layer, group), blocks=False)
    jagged = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    layer(torch.ones(2, 8))
    assert layer(torch.nested.nested_tensor([*jagged.unbind()])).is_nested
    assert layer(jagged).is_nested
    assert group(torch.randn(2, 5, 8).transpose(1, 2)).is_contiguous()
    assert list(inspect.signature(layer.forward).parameters) == ["input"]


def test_hooks_still_run():
    model = small_model("llama")
    nct.patch(model, blocks=False)
    layer, seen = model.model.layers[0], []
    for module in (layer.mlp.act_fn, layer.mlp, layer.input_layernorm):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    with regions_run() as regions:
        model(TOKENS)
    assert seen == [layer.input_layernorm, layer.mlp.act_fn, layer.mlp]
    assert sum("silu" in kinds_in([each]) for each in regions) == 1  # the other layer's


def test_copying_saving_and_unpatching():
    with torch.device("meta"):
        assert len(nct.patch(small_model("llama"), blocks=False).replaced) == 7
    model = small_model("llama")
    before = model(TOKENS).logits
    assert nct.patch(model, blocks=False) == nct.patch(model, blocks=False)

    duplicate = copy.deepcopy(model)
    nn.init.zeros_(duplicate.model.norm.weight)
    with regions_run() as regions:
        assert not duplicate(TOKENS).logits.any()
    assert regions

    saved = io.BytesIO()
    torch.save(model.model.layers[0].mlp, saved)
    assert b"normcupy" not in saved.getvalue()
    assert nct.patch(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)).replaced

    nct.unpatch(model)
    assert torch.equal(model(TOKENS).logits, before)
    assert not any("forward" in vars(module) for module in model.modules())


def assert_compiles_whole(model, run):
    """As its own code."""
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_near(run(compiled), run(model), 1e-3)
    assert "normcupy" not in graphs[0].code


def test_a_patched_model_compiles(device):
    model = small_model("gemma2").to(device)
    nct.patch(model, blocks=False)
    assert_compiles_whole(model, lambda model: model(TOKENS.to(device), use_cache=False).logits)


def test_a_vae(device, diffusers):
    vae = scrambled(diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)).to(device)
    latents = torch.randn(2, 4, 6, 6, device=device)
    report = assert_patch_changes_nothing(vae.decoder, lambda decoder: decoder(latents))
    assert sum(kinds_in([k]) == {"groupnorm", "silu"} and n for k, n in report.fused.items()) == 9
    assert not report.left
    assert_compiles_whole(vae.decoder, lambda decoder: decoder(latents))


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
    for name, kinds in {
        "down_blocks.0.resnets.0": {"groupnorm", "silu"},
        "down_blocks.0.attentions.0.norm": {"groupnorm"},
        "down_blocks.0.attentions.0.transformer_blocks.0.norm1": {"layernorm"},
        "down_blocks.0.attentions.0.transformer_blocks.0.ff.net.0": {"gelu"},
    }.items():
        assert kinds_in([report.replaced[name]]) == kinds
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
    assert "layernorm" in kinds_in([report.replaced[""]])
    assert_compiles_whole(module, run)
