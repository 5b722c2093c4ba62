"""Times `examples/chat.py` beside transformers' compiled `generate`, on random bfloat16 weights."""

import argparse
import timeit

import cupy
import torch

from benchmarks.suites.jobs import LLAMA_1B, causal_model
from examples.chat import Decoder
from normcupy._cuda.driver import device_facts

SMOLLM2 = {"width": 576, "mlp": 1536, "heads": (9, 3), "head_dim": 64, "layers": 30}
MODELS = {"smollm2_135m": LLAMA_1B | SMOLLM2 | {"vocabulary": 49152}, "llama_1b": LLAMA_1B}
PROMPT, NEW_TOKENS = list(range(3, 19)), 240


def replies(sizes):
    """Gives each library's function that replies to the prompt, and the weights' bytes."""
    with torch.device("cuda"):
        model, prompt = causal_model(**sizes).eval(), torch.tensor([PROMPT])
    weights = {name: cupy.from_dlpack(each.detach()) for name, each in model.named_parameters()}
    decoder = Decoder(model.config, weights, len(PROMPT) + NEW_TOKENS)
    # Given a static cache, `generate` compiles its decoding step with CUDA graphs.
    options = {"cache_implementation": "static", "do_sample": False}
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    functions = {
        "normcupy": lambda: list(decoder.generate(PROMPT)),
        "transformers": lambda: model.generate(prompt, **options).tolist(),
    }
    return functions, sum(each.nbytes for each in weights.values())


def report(name, functions, size):
    """Prints the best of five whole replies. Our decoder reads the weights for every token."""
    seconds = {who: min(timeit.repeat(f, number=1, repeat=5)) for who, f in functions.items()}
    card = device_facts(0)
    peak = 1e9 * card.bandwidth * card.multiprocessors
    bandwidth = size * (len(PROMPT) + NEW_TOKENS) / seconds["normcupy"]
    times = ", ".join(f"{who} {1e3 * each / NEW_TOKENS:.3f} ms" for who, each in seconds.items())
    print(f"{name}, for each new token: {times}; {bandwidth / peak:.0%} of {peak / 1e12:.1f} TB/s")


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__).parse_args()
    for name, sizes in MODELS.items():
        report(name, *replies(sizes))
