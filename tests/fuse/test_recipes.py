"""docs/recipes.md's functions, as printed, against float64 versions in torch."""

import functools
import re
from pathlib import Path

import pytest
import torch
from checks import F32, normal
from formulas import ORACLE, as_tuple, assert_near, expected
from torch.nn import functional

import normcupy as nc

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
X, ROW, SAMPLE = (2, 5, 48), (48,), (2, 1, 48)


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def sandwich(x, residual, post_weight, pre_weight):
    total = residual + rms(x) * (1 + post_weight)
    return rms(total) * (1 + pre_weight), total


def gated_residual(x, residual, gate, scale, shift):
    total = residual + gate * x
    return functional.layer_norm(total, ROW, eps=1e-6) * (1 + scale) + shift, total


def grouped(x, gate, weight, groups):
    parts = (x * functional.silu(gate)).chunk(groups, -1)
    return torch.cat([rms(part) for part in parts], -1) * weight


def across_heads(x, weight, cos, sin):
    return ORACLE.rope(rms(x.flatten(2)).view_as(x) * weight, cos, sin, interleaved=True)


# Each recipe's reference, the shapes of its arrays, and its other arguments.
RECIPES = {
    "sandwich": (sandwich, [X, X, ROW, ROW], ()),
    "gated_residual": (gated_residual, [X, X, *[SAMPLE] * 3], ()),
    "sigmoid_gated_norm": (lambda x, gate, w: rms(x) * w * gate.sigmoid(), [X, X, ROW], ()),
    "grouped_gated_norm": (grouped, [X, X, ROW], (3,)),
    "bias_gelu": (lambda x, bias: functional.gelu(x + bias, approximate="tanh"), [X, ROW], ()),
    "clamped_swiglu": (
        lambda gate, up, limit: functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit),
        [X, X],
        (0.7,),
    ),
    "routed_swiglu": (
        lambda packed, weights: functional.silu(packed[:, :24]) * packed[:, 24:] * weights,
        [(10, 48), (10, 1)],
        (),
    ),
    "norm_across_heads_then_rope": (across_heads, [(2, 5, 3, 16), (3, 16), *[(5, 1, 8)] * 2], ()),
}


@functools.cache
def printed():
    namespace = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block.replace("import cupy as", "import numpy as"), namespace)
    return namespace


@pytest.mark.parametrize("name", re.findall(r"^def (\w+)", PAGE, re.MULTILINE))
def test_a_recipe(backend, name):
    reference, shapes, others = RECIPES[name]
    arrays = [normal(shape, seed=seed) for seed, shape in enumerate(shapes)]
    results, pullback = nc.vjp(
        lambda *given: as_tuple(printed()[name](*given, *others)), *map(backend.put, arrays)
    )
    cotangents = [normal(y.shape, seed=9 + k) for k, y in enumerate(results)]
    found = *results, *pullback(tuple(map(backend.put, cotangents)))
    wanted = expected(lambda _, *given: reference(*given, *others), arrays, cotangents)
    for place, (a, b) in enumerate(zip(found, (*wanted[0], *wanted[1]), strict=True)):
        assert_near(backend.get(a), b, f"array {place}", F32, arrays[0].size / a.size)


@pytest.mark.no_gpu
def test_trainer_takes_the_same_steps_with_the_chunked_loss(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    data = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(9) < n, -100)}
        for n, ids in enumerate(torch.randint(50, (8, 9)))
    ]

    def train(kind):
        model, heads = kind.from_pretrained(tmp_path), []
        model.lm_head.register_forward_hook(lambda *_: heads.append(model.training))
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=1.0,
            use_cpu=True,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        losses = trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]
        return any(heads), (losses, model.state_dict())

    ours, theirs = train(printed()["LlamaForCausalLM"]), train(transformers.LlamaForCausalLM)
    assert (ours[0], theirs[0]) == (False, True)
    torch.testing.assert_close(ours[1], theirs[1])


def test_the_chunked_loss_takes_labels_that_are_shifted_already():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model, (tokens, shifted) = printed()["LlamaForCausalLM"](config), torch.randint(50, (2, 3, 9))
    given = {"input_ids": tokens, "labels": tokens, "shift_labels": shifted}
    torch.testing.assert_close(model.train()(**given)["loss"], model.eval()(**given).loss)
