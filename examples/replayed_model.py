"""Takes a real language model from plain to replayed, and prints both times and both replies.

    python -m examples.replayed_model [a model's name or folder] [--tokens N]

Without a GPU nothing is replayed, and the times mean little.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import normcupy.torch

QUESTION = "Explain in one paragraph why the sky is blue."


def reply(model, prompt, tokens):
    """Gives the new tokens, and the seconds that they took."""
    start = time.perf_counter()
    text = model.generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    return text[0, -tokens:].tolist(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = prompt.to(device)

    def show(name):
        _, first = reply(model, prompt, arguments.tokens)
        tokens, seconds = reply(model, prompt, arguments.tokens)
        each = 1e3 * seconds / arguments.tokens
        print(f"{name}: {each:.2f} ms a token, after a first reply of {first:.1f} s.")
        print(f"  {tokenizer.decode(tokens)!r}")

    show("Plain")
    report = normcupy.torch.patch(model, cuda_graphs=True)
    show("Patched")
    print(report)


if __name__ == "__main__":
    main()
