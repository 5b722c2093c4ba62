"""Trains a small character model on Python's own documentation, with no framework.

It runs on CuPy where there is a GPU and on NumPy otherwise.
"""

import argparse
import time
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import normcupy as nc

CONTEXT, EMBEDDING, WIDTH, BLOCKS, BATCH = 12, 16, 128, 2, 256


def array_module():
    try:
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except (ImportError, RuntimeError):
        print("Training on the CPU with NumPy: no GPU was found.")
        return np
    print(f"Training on {name} with CuPy.")
    return cupy


def initial_parameters(xp, alphabet_size, random):
    def matrix(rows, columns, gain=1.0):
        return xp.asarray(random.normal(0, gain / rows**0.5, (rows, columns)), "float32")

    parameters = {
        "embedding": matrix(alphabet_size, EMBEDDING, alphabet_size**0.5),
        "inward": matrix(CONTEXT * EMBEDDING, WIDTH),
        "outward": matrix(WIDTH, alphabet_size, 0.1),
        "norm": xp.ones(WIDTH, "float32"),
    }
    for block in range(BLOCKS):
        parameters[f"norm{block}"] = xp.ones(WIDTH, "float32")
        parameters[f"gate_up{block}"] = matrix(WIDTH, 4 * WIDTH)
        parameters[f"down{block}"] = matrix(2 * WIDTH, WIDTH, 0.3)
    return parameters


def logits(p, windows):
    """Gated blocks with a residual stream, as in Llama, over the last few characters."""
    embedded = p["embedding"][windows].reshape(len(windows), -1)
    residual = nc.group_norm(embedded, CONTEXT) @ p["inward"]
    hidden = nc.layer_norm(residual, p["norm"])
    for block in range(BLOCKS):
        update = nc.swiglu(hidden @ p[f"gate_up{block}"]) @ p[f"down{block}"]
        hidden, residual = nc.add_rms_norm(update, residual, p[f"norm{block}"])
    return hidden @ p["outward"]


def loss(parameters, xp, windows, following):
    scores = logits(parameters, windows)
    scores = scores - nc.stop_gradient(scores).max(-1, keepdims=True)
    return (xp.log(xp.exp(scores).sum(-1)) - scores[xp.arange(len(windows)), following]).mean()


def train(xp, text, steps, seconds):
    """Adam. Returns the parameters and each step's loss."""
    random = np.random.default_rng(0)
    parameters = initial_parameters(xp, int(text.max()) + 1, random)
    moments = {name: xp.zeros((2, *p.shape), "float32") for name, p in parameters.items()}
    losses, deadline = [], time.monotonic() + seconds
    with tqdm(range(1, steps + 1), unit="step") as progress:
        for step in progress:
            starts = random.integers(len(text) - CONTEXT, size=(BATCH, 1))
            batch = xp.asarray(text[starts + np.arange(CONTEXT + 1)])
            value, gradients = nc.value_and_grad(loss)(parameters, xp, batch[:, :-1], batch[:, -1])
            rate = 4e-3 * min(step / 20, 1.05 - step / steps) * (1 - 0.99**step) ** 0.5
            for name, gradient in gradients.items():
                mean, square = moments[name]
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient * gradient - square)
                parameters[name] -= rate * mean / (xp.sqrt(square) + 1e-8)
            losses.append(float(value))
            progress.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
            if time.monotonic() > deadline:
                break
    return parameters, losses


def sample(xp, parameters, alphabet, prompt, length):
    random, written = np.random.default_rng(1), [alphabet.index(each) for each in prompt]
    for _ in range(length):
        scores = logits(parameters, xp.asarray([written[-CONTEXT:]]))[0]
        noise = xp.asarray(random.gumbel(size=len(alphabet)))
        written.append(int((scores / 0.6 + noise).argmax()))
    return "".join(alphabet[code] for code in written)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seconds", type=float, default=45, help="stop early after this long")
    arguments = parser.parse_args()

    characters = " ".join(" ".join(topics.values()).split())
    alphabet, text = np.unique(list(characters), return_inverse=True)
    xp = array_module()
    parameters, losses = train(xp, text, arguments.steps, arguments.seconds)
    print(f"The loss fell from {losses[0]:.2f} to {np.mean(losses[-20:]):.2f}. The model writes:\n")
    print(sample(xp, parameters, list(alphabet), "The function ", 240))


if __name__ == "__main__":
    main()
