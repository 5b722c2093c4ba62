"""Trains a small transformer on Python's own documentation, with no framework.

It runs on CuPy where there is a GPU and on NumPy otherwise. On a GPU each step is one replay of
a CUDA graph, and at the end it is timed beside the same model in plain CuPy.
"""

import argparse
import re
import textwrap
import time
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import normcupy as nc

try:
    import cupy as xp

    GPU = xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
except (ImportError, RuntimeError):
    xp, GPU = np, None

CAP = 20.0


class Size(NamedTuple):
    width: int
    heads: int
    blocks: int
    context: int
    batch: int


SMALL = Size(width=96, heads=3, blocks=2, context=48, batch=16)
LARGE = Size(width=512, heads=8, blocks=4, context=512, batch=16)


@nc.fuse
def capped_softmax(scores, is_visible, scale):
    """Gemma 2's attention weights. The cap keeps exp from overflowing, so no maximum is needed."""
    weights = nc.math.exp(CAP * nc.math.tanh(scores * (scale / CAP)))
    weights = nc.math.where(is_visible, weights, 0)
    return weights / weights.sum(-1, keepdims=True)


def adam(parameter, gradient, mean, square, rate):
    mean = mean + 0.1 * (gradient - mean)
    square = square + 0.01 * (gradient * gradient - square)
    return parameter - rate * mean / (square**0.5 + 1e-8), mean, square


FUSED = SimpleNamespace(
    rms_norm=nc.rms_norm,
    add_rms_norm=nc.add_rms_norm,
    qk_norm_rope=nc.qk_norm_rope,
    swiglu=nc.swiglu,
    capped_softmax=capped_softmax,
    cross_entropy=nc.cross_entropy,
    adam=nc.fuse(adam),
)


def initial_parameters(size, alphabet_size):
    random, width = np.random.default_rng(0), size.width

    def matrix(rows, columns, gain=1.0):
        return xp.asarray(random.normal(0, gain / rows**0.5, (rows, columns)), "float32")

    parameters = {
        "embedding": matrix(alphabet_size, width, alphabet_size**0.5),
        "norm": xp.ones(width, "float32"),
        "output": matrix(width, alphabet_size, 0.1),
    }
    for n in range(size.blocks):
        parameters |= {
            f"qkv{n}": matrix(width, 3 * width),
            f"q_norm{n}": xp.ones(width // size.heads, "float32"),
            f"k_norm{n}": xp.ones(width // size.heads, "float32"),
            f"merge{n}": matrix(width, width, 0.3),
            f"middle_norm{n}": xp.ones(width, "float32"),
            f"gate_up{n}": matrix(width, 4 * width),
            f"down{n}": matrix(2 * width, width, 0.3),
            f"last_norm{n}": xp.ones(width, "float32"),
        }
    return parameters


def logits(p, tokens, size, ops=FUSED):
    """A decoder as in Qwen3: attention with a QK norm and RoPE, then SwiGLU, in each block."""
    (batch, length), head = tokens.shape, size.width // size.heads
    positions = xp.arange(length, dtype="float32")[:, None]
    angles = positions * 1000 ** (-xp.arange(0, head, 2, dtype="float32") / head)
    cos, sin, is_visible = xp.cos(angles), xp.sin(angles), positions >= positions.T

    residual = p["embedding"][tokens.ravel()]
    hidden = ops.rms_norm(residual, p["norm"])
    for n in range(size.blocks):
        qkv = (hidden @ p[f"qkv{n}"]).reshape(batch, length, 3, size.heads, head)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        q, k = ops.qk_norm_rope(q, k, p[f"q_norm{n}"], p[f"k_norm{n}"], cos, sin)
        weights = ops.capped_softmax(q @ k.swapaxes(-1, -2), is_visible, head**-0.5)
        update = (weights @ v).swapaxes(1, 2).reshape(hidden.shape) @ p[f"merge{n}"]
        hidden, residual = ops.add_rms_norm(update, residual, p[f"middle_norm{n}"])
        update = ops.swiglu(hidden @ p[f"gate_up{n}"]) @ p[f"down{n}"]
        hidden, residual = ops.add_rms_norm(update, residual, p[f"last_norm{n}"])
    return hidden @ p["output"]


def loss(parameters, batch, size, ops=FUSED):
    """The cross-entropy of each next character."""
    return ops.cross_entropy(logits(parameters, batch[:, :-1], size, ops), batch[:, 1:].ravel())


class Trainer:
    """Adam, on random windows of the text."""

    def __init__(self, text, size, ops=FUSED, capture=True):
        self.text, self.size, self.ops = text, size, ops
        self.parameters = initial_parameters(size, int(text.max()) + 1)
        self.moments = {n: xp.zeros((2, *p.shape), "float32") for n, p in self.parameters.items()}
        self.random, self.steps = np.random.default_rng(0), 0
        # A replay runs no Python, so all that changes from step to step is kept in arrays.
        self.batch, self.rate = self.next_batch(), xp.zeros(1, "float32")
        self.run = nc.capture(self.update) if capture else self.update
        for moments in self.moments.values():
            moments[...] = 0  # Capturing has taken one step, at a rate of 0.

    def next_batch(self):
        starts = self.random.integers(len(self.text) - self.size.context, size=(self.size.batch, 1))
        return xp.asarray(self.text[starts + np.arange(self.size.context + 1)])

    def update(self):
        value, gradients = nc.value_and_grad(loss)(self.parameters, self.batch, self.size, self.ops)
        for name, gradient in gradients.items():
            parameter, (mean, square) = self.parameters[name], self.moments[name]
            self.ops.adam(
                parameter, gradient, mean, square, self.rate, out=(parameter, mean, square)
            )
        return value

    def step(self, rate):
        self.steps += 1
        self.batch[...] = self.next_batch()
        self.rate[...] = rate * (1 - 0.99**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        return float(self.run())


def train(trainer, steps, seconds):
    """Each step's loss. The rate falls to zero at whichever limit comes first."""
    losses, start = [], time.monotonic()
    with tqdm(range(steps), unit="step") as progress:
        for step in progress:
            done = max(step / steps, (time.monotonic() - start) / seconds)
            if done >= 1:
                break
            losses.append(trainer.step(rate=8e-3 * min((step + 1) / 20, 1 - done)))
            progress.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
    return losses


def sample(parameters, size, alphabet, prompt, length):
    random, written = np.random.default_rng(1), [alphabet.index(each) for each in prompt]
    for _ in range(length):
        scores = logits(parameters, xp.asarray([written[-size.context :]]), size)[-1]
        noise = xp.asarray(random.gumbel(size=len(alphabet)))
        written.append(int((scores / 0.6 + noise).argmax()))
    return "".join(alphabet[code] for code in written)


class Plain:
    """The same ops in CuPy's or NumPy's own functions, which `nc.grad` differentiates too."""

    def rms_norm(self, x, weight):
        return x / xp.sqrt(xp.mean(x * x, -1, keepdims=True) + 1e-6) * weight

    def add_rms_norm(self, x, residual, weight):
        total = x + residual
        return self.rms_norm(total, weight), total

    def qk_norm_rope(self, q, k, q_weight, k_weight, cos, sin):
        def rope(x):
            a, b = xp.split(x, 2, -1)
            return xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        return rope(self.rms_norm(q, q_weight)), rope(self.rms_norm(k, k_weight))

    def swiglu(self, x):
        gate, up = xp.split(x, 2, -1)
        return gate / (1 + xp.exp(-gate)) * up

    def capped_softmax(self, scores, is_visible, scale):
        weights = xp.where(is_visible, xp.exp(CAP * xp.tanh(scores * (scale / CAP))), 0)
        return weights / weights.sum(-1, keepdims=True)

    def cross_entropy(self, scores, labels):
        scores = scores - scores.max(-1, keepdims=True)
        chosen = xp.take_along_axis(scores, labels[:, None], -1)
        return xp.mean(xp.log(xp.exp(scores).sum(-1, keepdims=True)) - chosen)

    def adam(self, *arrays, out):
        for array, new in zip(out, adam(*arrays), strict=True):
            array[...] = new


def step_milliseconds(trainer):
    """The median of 15 steps. Each ends by reading the loss, which waits for the GPU."""
    times = []
    for _ in range(15):
        start = time.perf_counter()
        trainer.step(rate=1e-4)
        times.append(time.perf_counter() - start)
    return 1e3 * np.median(times)


def prose():
    """The sentences of Python's documentation, without its tables, headings and code."""
    paragraphs = (" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n"))
    sentences = (each for p in paragraphs for each in re.split(r"(?<=\.) ", re.sub('[*"]', "", p)))
    return " ".join(
        each for each in sentences if re.fullmatch(r"[A-Z][A-Za-z_,;\u2019() ]+\.", each)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000 if GPU else 750)
    parser.add_argument("--seconds", type=float, default=110, help="stop after this long")
    arguments = parser.parse_args()

    alphabet, text = np.unique(list(prose()), return_inverse=True)
    print(f"Training on {GPU} with CuPy." if GPU else "Training with NumPy: no GPU was found.")
    trainer = Trainer(text, SMALL)
    losses = train(trainer, arguments.steps, arguments.seconds)
    print(f"The loss fell from {losses[0]:.2f} to {np.mean(losses[-20:]):.2f}. The model writes:\n")
    written = sample(trainer.parameters, SMALL, list(alphabet), "The function ", 320)
    print(textwrap.fill(written, 100), end="\n\n")
    for size in (SMALL, LARGE) if GPU else ():
        ways = {"captured": (FUSED, True), "uncaptured": (FUSED, False), "plain": (Plain(), False)}
        times = {way: step_milliseconds(Trainer(text, size, *how)) for way, how in ways.items()}
        print(f"{size}: a step takes", ", ".join(f"{t:.1f} ms {way}" for way, t in times.items()))


if __name__ == "__main__":
    main()
