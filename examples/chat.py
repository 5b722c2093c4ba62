"""Answers a question with a language model of Llama's family, in CuPy alone.

Each token is one replay of a CUDA graph. With no GPU, the same code runs on NumPy. It needs the
`chat` extra, which downloads the model and reads its tokenizer, and does not need torch.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoTokenizer

import normcupy as nc

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@nc.fuse
def project(x, gain, eps, *weights):
    h = nc.rms_norm(x, gain, eps=eps)
    return tuple(nc.linear(h, weight) for weight in weights)


@nc.fuse
def gated(x, gain, eps, gate, up):
    return nc.swiglu(*project(x, gain, eps, gate, up))


@nc.fuse
def add_projection(x, update, weight):
    return x + nc.linear(update, weight)


@nc.fuse
def head(x, gain, eps, weight):
    return nc.linear(nc.rms_norm(x, gain, eps=eps), weight, dtype="float32")


@nc.fuse
def remember(keys, values, k, v, cos, sin, age):
    is_now = age == 0
    return nc.math.where(is_now, nc.rope(k, cos, sin), keys), nc.math.where(is_now, v, values)


@nc.fuse
def score(keys, q, cos, sin, scale):
    return (keys.astype("float32") * nc.rope(q, cos, sin)).sum(-1, keepdims=True) * scale


@nc.fuse
def attend(values, scores, age):
    weights = nc.softmax(nc.math.where(age >= 0, scores, -np.inf), axis=-2)
    return (weights * values).sum(-2, keepdims=True).astype(values.dtype)


def rope_frequencies(config):
    rope = config.rope_parameters
    frequencies = rope["rope_theta"] ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    if rope["rope_type"] == "default":
        return frequencies
    if rope["rope_type"] != "llama3":
        raise ValueError(f"this example has no RoPE of the type {rope['rope_type']}")
    # Llama 3 slows the pairs that turn only a few times within its first training's context.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return frequencies * np.interp(turns, limits, (1 / rope["factor"], 1))


class Decoder:
    """Reads one token at a time, with a cache of `length` tokens. The weights have transformers'
    names."""

    def __init__(self, config, weights, length):
        has_bias = any(name.endswith("bias") for name in weights)
        if config.model_type != "llama" or config.hidden_act != "silu" or has_bias:
            raise ValueError("this example runs only Llama's architecture, with SiLU and no biases")
        self.weights, self.eps, self.length = weights, config.rms_norm_eps, length
        self.embedding = weights["model.embed_tokens.weight"]
        angles = np.outer(np.arange(length), rope_frequencies(config))
        self.cos, self.sin = (xp.asarray(f(angles), "float32") for f in (np.cos, np.sin))
        # A layer's keys have the axes (head, the query heads that share it, slot, channel).
        shape = (
            config.num_hidden_layers,
            2,
            config.num_key_value_heads,
            1,
            length,
            config.head_dim,
        )
        self.cache = xp.zeros(shape, self.embedding.dtype)
        self.slots = xp.arange(length)[:, None]
        # A replay runs no Python, so the token and its position live on the GPU.
        self.token, self.position = xp.zeros((2, 1), "int64")
        self.step = nc.capture(self.read_token)

    def read_token(self):
        """Reads `token`, and replaces it with the likeliest next one."""
        x, age = self.embedding[self.token], self.position - self.slots
        cos, sin = self.cos[self.position], self.sin[self.position]
        for n, (keys, values) in enumerate(self.cache):

            def w(*names, n=n):
                return (self.weights[f"model.layers.{n}.{name}.weight"] for name in names)

            qkv = w("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
            qkv = project(x, *w("input_layernorm"), self.eps, *qkv)
            q, k, v = (each.reshape(len(keys), -1, 1, keys.shape[-1]) for each in qkv)
            remember(keys, values, k, v, cos, sin, age, out=(keys, values))
            update = attend(values, score(keys, q, cos, sin, keys.shape[-1] ** -0.5), age)
            x = add_projection(x, update.reshape(1, -1), *w("self_attn.o_proj"))
            gate_up = w("mlp.gate_proj", "mlp.up_proj")
            update = gated(x, *w("post_attention_layernorm"), self.eps, *gate_up)
            x = add_projection(x, update, *w("mlp.down_proj"))
        output = self.weights.get("lm_head.weight", self.embedding)
        self.token[...] = head(x, self.weights["model.norm.weight"], self.eps, output).argmax()
        self.position += 1

    def generate(self, prompt):
        """Yields the tokens that follow the prompt's, until the cache is full."""
        if not 0 < len(prompt) <= self.length:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and the cache {self.length}")
        self.position[...] = 0
        for token in prompt:
            self.token[...] = token
            self.step()
        for _ in range(self.length - len(prompt)):
            yield self.token.item()
            self.step()


def load(model):
    """Gives the configuration, weights and tokenizer of a model on the Hub, or in a folder."""
    files = ["*.json", "*.jinja", "model*.safetensors"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    stored = {
        n: a for file in folder.glob("model*.safetensors") for n, a in load_file(file).items()
    }
    weights = {n: a.astype("float32") if xp is np else xp.asarray(a) for n, a in stored.items()}
    return AutoConfig.from_pretrained(folder), weights, AutoTokenizer.from_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=200, help="the most that the answer may have")
    arguments = parser.parse_args()

    config, weights, tokenizer = load(arguments.model)
    messages = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    decoder = Decoder(config, weights, len(prompt) + arguments.tokens)
    answer, start = [], time.perf_counter()
    for token in decoder.generate(prompt):
        if token == tokenizer.eos_token_id:
            break
        answer.append(token)
    rate = (len(prompt) + len(answer)) / (time.perf_counter() - start)
    print(f"{tokenizer.decode(answer)}\n\n({rate:.0f} tokens a second with {xp.__name__})")


if __name__ == "__main__":
    main()
