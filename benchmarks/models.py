"""Whole models with random weights at real sizes, patched and not."""

import statistics
import time

import torch

import normcupy.torch as nct

PROMPT, NEW_TOKENS = 128, 16


def with_liger(model):
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP

    width = model.config.hidden_size
    for layer in model.model.layers:
        layer.input_layernorm, layer.post_attention_layernorm = (
            LigerRMSNorm(width),
            LigerRMSNorm(width),
        )
        layer.mlp = LigerSwiGLUMLP(model.config)
    model.model.norm = LigerRMSNorm(width)


def built(make, variant):
    with torch.device("cuda"):
        model = make()
        {"plain": lambda _: None, "normcupy": nct.patch, "liger": with_liger}[variant](model)
    return model.bfloat16()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8))


def vae_decode(variant, compiled):
    from diffusers.models.autoencoders.vae import Decoder

    blocks = {
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "block_out_channels": (128, 256, 512, 512),
    }
    decoder = built(lambda: Decoder(4, 3, **blocks), variant).eval()
    latents = torch.randn(1, 4, 128, 128, device="cuda", dtype=torch.bfloat16)
    if compiled:
        decoder.to(memory_format=torch.channels_last).compile()
    return torch.no_grad()(lambda: decoder(latents)), 1


def llama_training(variant, compiled):
    model = built(llama, variant)
    for layer in model.model.layers if compiled else ():
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (2, 2048), device="cuda")

    def step():
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, 1


def llama_decoding(variant, compiled):
    from transformers import StaticCache

    model = built(llama, variant).eval()
    cache = StaticCache(model.config, max_cache_len=PROMPT + 32 * NEW_TOKENS)
    token = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")

    def next_token(token):
        return model(token, past_key_values=cache).logits[:, -1:].argmax(-1)

    with torch.no_grad():
        first = next_token(token)
    step = torch.compile(next_token, mode="reduce-overhead") if compiled else next_token

    @torch.no_grad()
    def decode():
        token = first
        for _ in range(NEW_TOKENS):
            token = step(token).clone()

    return decode, NEW_TOKENS


MODELS = {
    "VAE decode to 1024 x 1024": vae_decode,
    "Llama 1B training step": llama_training,
    "Llama 1B, a token": llama_decoding,
}


class ModelJob:
    def __init__(self, model, variant, compiled):
        self.model, self.variant, self.compiled = model, variant, compiled

    def __str__(self):
        return f"{self.model}, {self.variant}{', compiled' * self.compiled}"

    def prepare(self):
        self.run, self.steps = MODELS[self.model](self.variant, self.compiled)
        for _ in range(2):
            self.run()

    def measure(self):
        def milliseconds():
            torch.cuda.synchronize()
            start = time.perf_counter()
            self.run()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1e3 / self.steps

        milliseconds()
        resting = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        median = statistics.median(milliseconds() for _ in range(9))
        yield {
            "suite": "models",
            "model": self.model,
            "mode": "compiled" if self.compiled else "eager",
            "variant": self.variant,
            "ms": median,
            "peak_extra_mb": (torch.cuda.max_memory_allocated() - resting) / 2**20,
        }
        del self.run
