"""Tiny models of many families. Each entry makes a model and a function that runs one like it."""

import functools

import torch
from patching import SIZES, transformers

FAMILIES = {}
_SIZES = SIZES | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
_ENCODER = {
    key: _SIZES[key]
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
}
# Every token goes to every expert, so that rounding cannot change the routing.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}


def _noise(model, *shape):
    """The same in every dtype."""
    weight = next(model.parameters())
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.bfloat16().to(weight.device, weight.dtype)


def _tokens(model, size):
    return (torch.arange(2 * size, device=model.device) * 7 % 61 + 3).reshape(2, size)


def _text(model, size):
    return model(_tokens(model, size), use_cache=False)[0]


def _encoded(model, size):
    return model(_tokens(model, size))[0]


def _translated(model, size):
    tokens = _tokens(model, size)
    return model(tokens, decoder_input_ids=tokens[:, 2:], use_cache=False)[0]


def _image(model, size):
    return model(_noise(model, 2, 3, 32, 32))[0]


def _from_config(family, run, settings):
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModel.from_config(config), run


def _add(run, common, families):
    for family, settings in families.items():
        FAMILIES[family] = functools.partial(_from_config, family, run, common | settings)


_add(
    _text,
    _SIZES,
    {
        **{
            family: {}
            for family in (
                "llama", "mistral", "qwen2", "qwen3", "gemma", "olmo", "olmo2", "phi3", "cohere",
                "granite", "stablelm", "starcoder2", "nemotron", "glm4", "helium", "phi",
                "persimmon", "gpt_neox",
            )
        },
        "gemma2": _SLIDING,
        "gemma3_text": _SLIDING,
        "mixtral": _EXPERTS | {"num_local_experts": 2},
        "qwen3_moe": _EXPERTS | {"num_experts": 2},
        "gpt_oss": _EXPERTS | _SLIDING | {"num_local_experts": 2},
    },
)  # fmt: skip
_SMALL = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
_add(
    _text,
    _SMALL,
    {
        "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
        "gptj": {"n_embd": 64, "n_layer": 2, "n_head": 4, "rotary_dim": 8},
        "opt": _ENCODER | {"ffn_dim": 96, "word_embed_proj_dim": 64},
        "falcon": {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
    },
)
_add(
    _encoded,
    _SMALL | _ENCODER,
    {
        "bert": {},
        "modernbert": {"pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2},
        "clip_text_model": {},
    },
)
_add(
    _translated,
    _SMALL | {"d_model": 64},
    {
        "t5": {
            "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 1,
            "feed_forward_proj": "gated-gelu",
        },
        "bart": {
            f"{half}_{key}": value
            for half in ("encoder", "decoder")
            for key, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
        },
    },
)  # fmt: skip
_add(
    _image,
    _ENCODER | {"image_size": 32, "patch_size": 8},
    {"vit": {}, "dinov2": {"use_swiglu_ffn": True}, "siglip_vision_model": {}},
)
_add(
    _image,
    {"image_size": 32, "depths": [1, 2]},
    {
        "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "layer_scale_init_value": 0.5},
        "swin": {"embed_dim": 16, "num_heads": [2, 4], "window_size": 2},
    },
)


def _diffusion(make):
    def family():
        import diffusers

        return make(diffusers)

    FAMILIES[make.__name__] = family
    return make


def _timestep(model):
    return torch.tensor([0.5, 0.25]).to(next(model.parameters()))


@_diffusion
def flux(diffusers):
    def run(model, size):
        shapes = (2, size, 4), (2, 5, 8), (2, 8)
        places = (torch.arange(3.0 * n, device=model.device).reshape(n, 3) for n in (size, 5))
        return model(*(_noise(model, *each) for each in shapes), _timestep(model) / 125, *places)[0]

    return diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ), run  # fmt: skip


@_diffusion
def wan(diffusers):
    def run(model, size):
        return model(_noise(model, 2, 4, 2, 4, size), _timestep(model), _noise(model, 2, 5, 8))[0]

    return diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4, text_dim=8,
        freq_dim=16, ffn_dim=64, num_layers=2, rope_max_seq_len=32,
    ), run  # fmt: skip


@_diffusion
def sd3(diffusers):
    def run(model, size):
        shapes = (2, 4, 4, size), (2, 5, 8), (2, 8)
        return model(*(_noise(model, *each) for each in shapes), _timestep(model))[0]

    return diffusers.SD3Transformer2DModel(
        sample_size=32, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, caption_projection_dim=32,
        pooled_projection_dim=8, pos_embed_max_size=16, qk_norm="rms_norm",
    ), run  # fmt: skip


@_diffusion
def dit(diffusers):
    def run(model, size):
        labels = torch.tensor([1, 2], device=model.device)
        return model(_noise(model, 2, 4, 8, 8), _timestep(model), labels)[0]

    return diffusers.DiTTransformer2DModel(2, 16, num_layers=2, sample_size=8), run


@_diffusion
def sana(diffusers):
    def run(model, size):
        return model(_noise(model, 2, 4, 4, size), _noise(model, 2, 5, 8), _timestep(model))[0]

    return diffusers.SanaTransformer2DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=16, num_layers=2,
        num_cross_attention_heads=2, cross_attention_head_dim=16, cross_attention_dim=32,
        caption_channels=8,
    ), run  # fmt: skip


@_diffusion
def sdxl_unet(diffusers):
    def run(model, size):
        return model(_noise(model, 2, 4, 8, size), _timestep(model), _noise(model, 2, 5, 8))[0]

    return diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, cross_attention_dim=8, norm_num_groups=4,
        attention_head_dim=2, use_linear_projection=True, mid_block_type=None,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    ), run  # fmt: skip


@_diffusion
def sd_vae(diffusers):
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(16, 32), norm_num_groups=4,
    ), lambda model, size: model.decode(_noise(model, 2, 4, 4, size))[0]  # fmt: skip


@_diffusion
def wan_vae(diffusers):
    return diffusers.AutoencoderKLWan(
        base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True]
    ), lambda model, size: model.decode(_noise(model, 1, 4, 2, 4, size))[0]


@_diffusion
def cogvideox(diffusers):
    def run(model, size):
        video, text = _noise(model, 2, 2, 4, 4, size), _noise(model, 2, 5, 8)
        angles = _noise(model, 2 * size, 16).float()
        return model(video, text, _timestep(model), image_rotary_emb=(angles.cos(), angles.sin()))[
            0
        ]

    return diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, num_layers=2,
        time_embed_dim=8, text_embed_dim=8, use_rotary_positional_embeddings=True,
    ), run  # fmt: skip
