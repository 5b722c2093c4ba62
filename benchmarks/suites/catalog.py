"""The models of a few layers, and their inputs. Each builder runs under `torch.device(...)`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch


class Model(NamedTuple):
    """`build` returns the module and `forward(call)`, which gives its one result.

    `call` is the module itself, or what `torch.compile` made of it.
    """

    build: Callable
    mode: str  # "training", "inference", "decoding" or "generating"
    gigabytes: float  # of the GPU's memory, to decide how many workers fit
    blocks: str = ""  # a pattern for the class names of the blocks that users compile one by one
    convolutional: bool = False
    liger: bool = False


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def language_config(family, *, width, mlp, heads, head_dim, layers, vocabulary=1024, **settings):
    import transformers

    return getattr(transformers, f"{family}Config")(
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        head_dim=head_dim,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        **settings,
    )


def language_model(family, head, **sizes):
    import transformers

    return getattr(transformers, family + head)(language_config(family, **sizes)).bfloat16()


def language_training(family, tokens=(2, 2048), **sizes):
    model = language_model(family, "Model", **sizes)
    embedded = randn(*tokens, sizes["width"]).requires_grad_()
    return model, lambda call: call(inputs_embeds=embedded, use_cache=False).last_hidden_state


def language_decoding(family, **sizes):
    from transformers import StaticCache

    model = language_model(family, "ForCausalLM", **sizes)
    cache = StaticCache(model.config, max_cache_len=512)
    prompts, token = [torch.ones(1, 16, dtype=torch.long)], torch.ones(1, 1, dtype=torch.long)

    def forward(call):
        if prompts:  # as in `generate`, the prompt does not go through the compiled model
            model(prompts.pop(), past_key_values=cache)
        # A CUDA graph overwrites its result at the next replay.
        return call(token, past_key_values=cache).logits.clone()

    return model, forward


def image_training(family, batch=128, **settings):
    import transformers

    config = getattr(transformers, f"{family}Config")(**settings)
    model, images = getattr(transformers, f"{family}Model")(config), torch.randn(batch, 3, 224, 224)

    def forward(call):
        with torch.autocast(images.device.type, torch.bfloat16):
            return call(images).last_hidden_state

    return model, forward


def flux(cudnn_attention):
    from diffusers import FluxTransformer2DModel

    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=2).bfloat16()
    inputs = {
        "hidden_states": randn(1, 4096, 64),
        "img_ids": randn(4096, 3),
        "encoder_hidden_states": randn(1, 512, 4096),
        "txt_ids": randn(512, 3),
        "pooled_projections": randn(1, 768),
        "timestep": randn(1),
    }
    return model, lambda call: call(**inputs, return_dict=False)[0]


def wan():
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_layers=3, num_attention_heads=12, ffn_dim=8960)
    float32 = set(model._keep_in_fp32_modules)  # `from_pretrained` does not narrow these
    for name, parameter in model.named_parameters():
        if float32.isdisjoint(name.split(".")):
            parameter.data = parameter.data.bfloat16()
    inputs = randn(1, 16, 5, 60, 104), randn(1), randn(1, 512, 4096)
    return model, lambda call: call(*inputs, return_dict=False)[0]


def wan_decoder():
    from diffusers import AutoencoderKLWan

    latents = randn(1, 16, 1, 60, 104)
    return AutoencoderKLWan().decoder.bfloat16(), lambda call: call(latents)


def sd_decoder(widths=(128, 256, 512, 512), side=128):
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(4, 3, ("UpDecoderBlock2D",) * len(widths), widths).bfloat16()
    latents = randn(1, 4, side, side)
    return model, lambda call: call(latents)


def sdxl():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
        up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        layers_per_block=1,
        use_linear_projection=True,
    ).bfloat16()
    inputs = randn(2, 4, 128, 128), randn(2), randn(2, 77, 2048)
    return model, lambda call: call(*inputs, return_dict=False)[0]


def trained_language(family, gigabytes, **sizes):
    build = partial(language_training, family, **sizes)
    return Model(build, "training", gigabytes, "DecoderLayer$", liger=True)


MODELS = {
    "llama_train": trained_language(
        "Llama", 4.5, width=2048, mlp=8192, heads=(32, 8), head_dim=64, layers=4
    ),
    "qwen3_train": trained_language(
        "Qwen3", 4.5, width=2048, mlp=6144, heads=(16, 8), head_dim=128, layers=4
    ),
    "gemma3_train": trained_language(
        "Gemma3Text",
        5.5,
        width=2560,
        mlp=10240,
        heads=(8, 4),
        head_dim=256,
        layers=3,
        layer_types=["full_attention"] * 3,
    ),
    "qwen3_decode": Model(
        partial(
            language_decoding, "Qwen3", width=1024, mlp=3072, heads=(16, 8), head_dim=128, layers=12
        ),
        "decoding",
        2,
        liger=True,
    ),
    "vit_train": Model(
        partial(image_training, "ViT", num_hidden_layers=4), "training", 5, "ViTLayer$"
    ),
    "flux_infer": Model(partial(flux, cudnn_attention=True), "inference", 4, "TransformerBlock$"),
    # In torch 2.11, training this model with cuDNN's attention makes an illegal memory access.
    "flux_train": Model(partial(flux, cudnn_attention=False), "training", 8, "TransformerBlock$"),
    "wan_infer": Model(wan, "inference", 2.5, "TransformerBlock$"),
    "wan_vae": Model(wan_decoder, "inference", 3, convolutional=True),
    "sd_vae": Model(sd_decoder, "inference", 5, convolutional=True),
    "sdxl_infer": Model(sdxl, "inference", 4.5, convolutional=True),
    "convnext_train": Model(
        partial(image_training, "ConvNext", depths=[1, 1, 2, 1]), "training", 5, convolutional=True
    ),
}
