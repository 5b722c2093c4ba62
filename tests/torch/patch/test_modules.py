"""`patch` on the norms and GLUs that libraries spell in ways of their own."""

import importlib
import sys

import pytest
import torch
from patching import (
    assert_like,
    assert_patch_changes_nothing,
    compare,
    kinds_in,
    norm_class,
    pair,
    regions_run,
    scrambled,
    transformers,
)
from torch import nn

import normcupy.torch as nct

BF16, F32 = torch.bfloat16, torch.float32


def from_diffusers(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"diffusers.models.{module}"), name)


@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, BF16), (BF16, F32)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize(
    ("path", "bias"),
    [
        ("wan.WanRMS_norm", False),
        ("qwenimage.QwenImageRMS_norm", True),
        ("hunyuanvideo15.HunyuanVideo15RMS_norm", False),
    ],
)
def test_the_video_vaes_norms(device, diffusers, path, bias, layout, dtypes):
    torch.manual_seed(0)
    norm = from_diffusers(f"autoencoders.autoencoder_kl_{path}")(24, images=False, bias=bias)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    patched, plain, report = pair(norm.to(device, dtypes[1]))
    x = torch.randn(2, 24, 3, 4, 5, device=device).to(dtypes[0], memory_format=layout)
    assert len(compare(patched, plain, x, precision=dtypes[0])) == 1
    x[0, :, 0, 0], x[0, :, 1, 0] = 0, 1e-13  # where eps is the divisor
    assert_like(patched(x), plain(x), dtypes[0])
    with torch.autocast(device, BF16):
        assert_like(patched(x), plain(x), dtypes[0])
    assert not report.left


class SigmoidGatedNorm(nn.Module):
    def __init__(self, stepwise):
        super().__init__()
        self.weight, self.eps, self.stepwise = nn.Parameter(torch.randn(32)), 1e-2, stepwise

    def forward(self, x, gate):
        y = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)
        y = self.weight * (y.to(x.dtype) if self.stepwise else y)
        return (y * transformers.activations.ACT2FN["sigmoid"](gate.float())).to(x.dtype)


def falcon(before):
    return norm_class("falcon_h1", "NormGated")(32, n_groups=4, norm_before_gate=before)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda: SigmoidGatedNorm(False),
        lambda: SigmoidGatedNorm(True),
        lambda: norm_class("zamba2", "NormGated")(32, 8),
        lambda: falcon(False),
        lambda: falcon(True),
    ],
)
def test_sigmoid_gated_and_grouped_gated_norms(device, make, dtype):
    importlib.import_module("transformers.activations")
    torch.manual_seed(0)
    patched, plain, report = pair(scrambled(make()).to(device, dtype))
    for shape in (2, 5, 32), (3, 32):
        x, gate = torch.randn(2, *shape, device=device, dtype=dtype)
        (region,) = compare(patched, plain, x, gate)
        assert "rmsnorm" in kinds_in([region])
    assert not report.left


def llama4_experts():
    config = transformers.Llama4TextConfig(hidden_size=8, intermediate_size=12, num_local_experts=2)
    experts = norm_class("llama4", "TextExperts")(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter)
    return experts


def gemma3n_mlp(sparsity):
    config = transformers.Gemma3nTextConfig(hidden_size=8, intermediate_size=12)
    config.activation_sparsity_pattern = [sparsity]
    mlp = norm_class("gemma3n", "TextMLP")(config)
    if sparsity and not hasattr(mlp, "std_multiplier"):
        pytest.skip("this transformers makes a distribution in each call, so the MLP is left alone")
    return mlp


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (llama4_experts, "silu"),
        (lambda: gemma3n_mlp(0.0), "gelu"),
        (lambda: gemma3n_mlp(0.5), "gelu"),
        (
            lambda: from_diffusers("transformers.transformer_flux2.Flux2SwiGLU")(),
            "silu",
        ),
        (lambda: from_diffusers("transformers.sana_transformer.GLUMBConv")(4, 4), "silu"),
    ],
)
def test_glus_that_are_not_plain_mlps(device, diffusers, make, said):
    torch.manual_seed(0)
    patched, plain, report = pair(make().to(device))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        regions = compare(patched, plain, torch.randn(2, 4, 3, 8, device=device))
    assert said in kinds_in(regions)
    assert not report.left


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_decoders_last_norm_fuses_with_its_activation_and_keeps_the_strides(
    device, diffusers, weights
):
    torch.manual_seed(0)
    decoder = from_diffusers("autoencoders.vae.Decoder")(4, 3, block_out_channels=(32,))
    decoder = scrambled(decoder).to(device, memory_format=weights).eval()
    z = torch.randn(2, 4, 6, 5, device=device)
    strides = decoder(z).stride()
    report = assert_patch_changes_nothing(decoder, lambda decoder: decoder(z))
    assert kinds_in([report.replaced[""]]) == {"groupnorm", "silu"}
    assert decoder(z).stride() == strides
    assert not report.left


@pytest.mark.no_gpu
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(
    ("patterns", "norms"),
    [
        ({"include": "1"}, 2),
        ({"include": ["0.0", "*.2"]}, 3),
        ({"exclude": "*.0"}, 2),
        ({"include": "0", "exclude": ["0.2"]}, 1),
        ({"include": []}, 0),
    ],
)
def test_include_and_exclude(patterns, norms, blocks):
    layers = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2)]
    model = nn.Sequential(*layers)
    nct.patch(model, blocks=blocks, **patterns)
    assert sum(type(norm) is not nn.LayerNorm for layer in layers for norm in layer[::2]) == norms
    with regions_run() as regions:
        model(torch.randn(3, 8))
    assert sum("layernorm" in kinds_in([each]) for each in regions) == norms
    captured = [type(each) is not nn.Sequential for each in (model, *layers)]
    assert captured == [False, False, blocks and patterns == {"include": "1"}]


@pytest.mark.no_gpu
@pytest.mark.parametrize("bad", [{"include": [nn.LayerNorm]}, {"exclude": 3}, {"blocks": "yes"}])
def test_bad_options_are_refused_before_anything_changes(bad):
    norm = nn.LayerNorm(8)
    with pytest.raises(TypeError, match=next(iter(bad))):
        nct.patch(norm, **bad)
    assert type(norm) is nn.LayerNorm


@pytest.mark.no_gpu
@pytest.mark.parametrize("argument", ["include", "exclude"])
@pytest.mark.parametrize("pattern", ["layers.*", ["model", "model.layer.0"]])
def test_a_pattern_that_matches_nothing_is_refused_with_names_that_exist(argument, pattern):
    layers = nn.ModuleList([nn.LayerNorm(8)])
    model = nn.ModuleDict({"model": nn.ModuleDict({"layers": layers})})
    with pytest.raises(ValueError, match=rf"{argument}=.* matches no module.*'model\.layers\.0'"):
        nct.patch(model, **{argument: pattern})
    assert type(layers[0]) is nn.LayerNorm


@pytest.mark.no_gpu
def test_an_old_transformers_is_warned_of(monkeypatch):
    norm = norm_class("llama", "RMSNorm")(8)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.55.0.dev0")
    with pytest.warns(UserWarning, match=r"transformers 5\.0 or later, and this is 4\.55"):
        nct.patch(norm)
