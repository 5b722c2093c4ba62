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
    "dropout_add_norm": "dropout + add + LayerNorm",
    "softmax": "softmax",
    "log_softmax": "log-softmax",
    "cross_entropy": "cross-entropy",
    "linear_cross_entropy": "linear + cross-entropy",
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
    "finetune_qwen3": "Fine-tune Qwen3-0.6B",
    "lora_llama": "LoRA on Llama-1B",
    "pretrain_gpt2": "Pretrain GPT-2",
    "finetune_bert": "Fine-tune BERT",
    "generate_qwen3": "Generate, Qwen3-0.6B",
    "generate_llama_1b": "Generate, Llama-1B, batch 8",
    "generate_llama_8b": "Generate, Llama-8B",
    "denoise_sd15": "Stable Diffusion's UNet",
}
DECODING = MODELS["qwen3_decode"]
VARIANTS = {
    "normcupy": "normcupy",
    "eager": "torch eager",
    "inductor": "torch.compile",
    "liger": "Liger",
    "cudnn": "cuDNN",
    "xla": "XLA",
    "quack": "QuACK",
    "flashinfer": "FlashInfer",
    "flaggems": "FlagGems",
    "fastest_seen": "the fastest time seen from a peer",
}
# Each way to run a model, and its variants, of which the best counts.
EAGER, LIGER, PATCH = "Eager", "Liger", "`patch`"
COMPILED, GRAPHED = "torch.compile", "torch.compile with CUDA graphs"
REPLAYED = "`patch` with CUDA graphs"
MODULES, OUR_BACKEND = "`blocks=False`", "`normcupy_inductor`"
WAYS = {
    EAGER: ["eager"],
    LIGER: ["liger"],
    COMPILED: ["inductor", "inductor_blocks"],
    GRAPHED: ["inductor_graphs", "inductor_block_graphs"],
    MODULES: ["patch_modules"],
    PATCH: ["patch"],
    REPLAYED: ["patch_graphs"],
    OUR_BACKEND: ["normcupy_inductor"],
}
KERNEL_SUITES = {
    "ops": "Named ops",
    "sweep": "Other widths, dtypes and images",
    "scale": "Inputs of up to 4.7 GB",
    "fusions": "Gates, modulation and activations",
    "quantised": "Quantised results",
    "serving": "QK norm and RoPE, 1 to 256 tokens",
    "formulas": "Formulas",
    "softmax": "Softmax and log-softmax",
    "dropout": "Dropout + add + LayerNorm",
    "jax": "Named ops under `jax.jit`",
}
PASSES = {"fwd": "forward", "bwd": "backward", "fwd+bwd": "forward and backward"}


def kernel_name(case):
    op, shape, dtype = case.split()
    return f"{OPS[op]} {shape.replace('x', '×')}" + f" {dtype}" * (dtype != "bfloat16")
