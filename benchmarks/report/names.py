"""What the docs call the data file's cases and variants."""

OPS = {
    "rms": "RMSNorm",
    "rms_qkv": "RMSNorm of a QKV slice",
    "add_rms": "add + RMSNorm",
    "layer": "LayerNorm",
    "geglu": "GeGLU",
    "swiglu": "SwiGLU",
    "swiglu_clamped": "clamped SwiGLU",
    "gn_nchw": "GroupNorm NCHW",
    "gn_silu_nchw": "GroupNorm + SiLU NCHW",
    "gn_silu_nhwc": "GroupNorm + SiLU NHWC",
    "gn_time_nchw": "bias + GroupNorm + SiLU NCHW",
    "gn_time_nhwc": "bias + GroupNorm + SiLU NHWC",
    "gn_modulated_nchw": "modulated GroupNorm + SiLU NCHW",
    "gn_modulated_nhwc": "modulated GroupNorm + SiLU NHWC",
    "per_head_qkv": "RMSNorm with a weight a head",
    "ada_layer": "adaptive LayerNorm",
    "channel_layer": "LayerNorm over channels",
    "rms_gate_after": "RMSNorm, then gate",
    "rms_gate_before": "gate, then RMSNorm",
    "sandwich": "sandwich norm",
    "gated_residual": "gated residual + adaLN",
    "norm_rope": "RMSNorm + RoPE",
    "norm_silu": "RMSNorm + SiLU",
    "qk_norm_rope": "QK norm + RoPE",
}
QUANTISING = {"rms": "RMSNorm", "swiglu": "SwiGLU", "quantize": "`nc.quantize`"}
FORMATS = {
    "fp8_row": "FP8 by row",
    "fp8_block": "FP8 by block",
    "deepgemm": "DeepGEMM's FP8",
    "int8": "INT8",
    "mxfp8": "swizzled MXFP8",
    "nvfp4": "swizzled NVFP4",
}
OPS |= {
    f"{op}_{kind}": f"{QUANTISING[op]} to {FORMATS[kind]}" for op in QUANTISING for kind in FORMATS
}
MODELS = {
    "llama_train": "Llama, training",
    "qwen3_train": "Qwen3, training",
    "gemma3_train": "Gemma 3, training",
    "qwen3_decode": "Qwen3, decoding",
    "vit_train": "ViT, training",
    "convnext_train": "ConvNeXt, training",
    "flux_train": "Flux, training",
    "flux_infer": "Flux",
    "wan_infer": "Wan",
    "sdxl_infer": "SDXL's UNet",
    "wan_vae": "Wan's VAE",
    "sd_vae": "SD's VAE",
}
DECODING = MODELS["qwen3_decode"]
VARIANTS = {
    "normcupy": "normcupy",
    "eager": "torch eager",
    "inductor": "torch.compile",
    "liger": "Liger",
    "cudnn": "cuDNN",
    "xla": "XLA",
}
PASSES = {"fwd": "forward", "bwd": "backward", "fwd+bwd": "forward and backward"}


def kernel_name(case):
    op, shape, dtype = case.split()
    return f"{OPS[op]} {shape.replace('x', '×')}" + f" {dtype}" * (dtype != "bfloat16")
