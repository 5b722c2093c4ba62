"""Seeded random programs of several ops, for any framework, and their values in float64.

Programs draw on a few forms of call and on arrays of a few shapes, so that the same call keeps
coming back with other arguments differentiated. That is what finds a cache with too short a key.
"""

import random
from typing import NamedTuple

import numpy as np
import oracle
import torch
from checks import F32, F64, as_double, assert_close, normal

import normcupy as nc

SHAPES = {"image": (3, 8, 8), "packed": (3, 8, 16), "vector": (8,), "per_sample": (3, 8)}
_KINDS = {"weight": "vector", "bias": "vector", "pre_bias": "per_sample"}  # others are images
DIFFERENTIATED, FROZEN, CONSTANT = ROLES = "differentiated", "frozen", "constant"


class Form(NamedTuple):
    """A call without its arrays. Every result is an image."""

    name: str
    arguments: tuple
    options: tuple = ()

    def kind(self, argument):
        packed = self.name.endswith("glu") and "up" not in self.arguments
        return "packed" if packed else _KINDS.get(argument, "image")

    def ours(self, *arrays):
        given = dict(zip(self.arguments, arrays, strict=True))
        result = getattr(nc, self.name)(**given, **dict(self.options))
        return result if "residual" in given else (result,)

    def formula(self, *arrays):
        given, total = dict(zip(self.arguments, arrays, strict=True)), ()
        if "residual" in given:
            given["x"] = given["x"] + given.pop("residual")
            total = (given["x"],)
        return oracle.evaluate(self.name, given, dict(self.options))[0], *total


# Neighbours have arrays of the same shapes, and differ in an option or in an argument's meaning.
FORMS = [
    Form("rms_norm", ("x", "weight")),
    Form("rms_norm", ("x", "bias")),
    Form("rms_norm", ("x", "weight"), (("weight_offset", 1.0), ("eps", 0.5))),
    Form("layer_norm", ("x", "weight", "bias")),
    Form("group_norm", ("x", "weight", "bias"), (("num_groups", 2), ("channel_axis", -1))),
    Form("group_norm", ("x", "weight", "pre_bias"), (("num_groups", 2), ("activation", "silu"))),
    Form("add_rms_norm", ("x", "residual", "weight")),
    Form("add_layer_norm", ("x", "residual", "gate"), (("axis", (1, 2)),)),
    Form("layer_norm", ("x", "gate"), (("gate_position", "before"),)),
    Form("swiglu", ("x", "up"), (("limit", 1.5),)),
    Form("reglu", ("x", "up")),
    Form("geglu", ("x",), (("packing", "interleaved"),)),
]


class Step(NamedTuple):
    form: Form
    operands: tuple  # the names of leaves and of earlier results
    factor: str | None  # a vector that multiplies the first result
    style: int  # which of a framework's ways of making a call to use, modulo their number
    stopped: bool  # whether it runs with no gradient


class Program(NamedTuple):
    leaves: dict
    roles: dict
    steps: list
    cotangents: dict  # for the results that the loss uses
    style: int  # as a step's, for the whole

    def arrays(self, put):
        """The leaves that are arguments, and the constants: other leaves, and the cotangents."""
        constants = {f"d{name}": put(array) for name, array in self.cotangents.items()}
        arguments = {}
        for name, array in self.leaves.items():
            (constants if self.roles[name] == CONSTANT else arguments)[name] = put(array)
        return arguments, constants

    def loss(self, arguments, constants, run, stop):
        """The loss and its results. `run(step, arrays)` makes a call; `stop` stops a gradient."""
        values = dict(constants)
        for name, array in arguments.items():
            values[name] = stop(array) if self.roles[name] == FROZEN else array
        for number, step in enumerate(self.steps):
            results = list(run(step, [values[name] for name in step.operands]))
            if step.factor:
                results[0] = results[0] * values[step.factor]
            for which, result in enumerate(results):
                values[f"result{number}_{which}"] = result
        used = {name: values[name] for name in self.cotangents}
        terms = [(result * values[f"d{name}"]).sum() for name, result in used.items()]
        return sum(terms[1:], terms[0]), used

    def check(self, results, gradients):
        """Takes NumPy arrays by name. Each call adds its own bound to the error."""

        def run(step, arrays):
            with torch.set_grad_enabled(not step.stopped):
                return step.form.formula(*arrays)

        arguments, constants = self.arrays(as_double)
        leaves = [array.requires_grad_() for array in arguments.values()]
        loss, expected = self.loss(arguments, constants, run, torch.Tensor.detach)
        slopes = torch.autograd.grad(loss, leaves, materialize_grads=True)
        expected |= dict(zip(arguments, slopes, strict=True))
        found = {**results, **gradients}
        assert found.keys() == expected.keys()
        for name, array in found.items():
            assert array.dtype == self.dtype, name
            assert_close(array, expected[name], what=f"{name} of {self}", steps=len(self.steps))

    @property
    def dtype(self):
        return self.leaves["image0"].dtype

    def __str__(self):
        return "\n".join(map(str, (self.dtype, self.roles, *self.steps, list(self.cotangents))))


def program(seed):
    draw = random.Random(seed)
    dtype = F64 if draw.random() < 0.2 else F32
    counts = {"image": 3, "packed": 2, "vector": 4, "per_sample": 2}
    pools = {kind: [f"{kind}{i}" for i in range(count)] for kind, count in counts.items()}
    leaves = {
        name: normal(SHAPES[kind], dtype, seed=draw.getrandbits(32))
        for kind, names in pools.items()
        for name in names
    }
    roles = {name: draw.choices(ROLES, (2, 1, 1))[0] for name in leaves}

    forms, steps, results = [FORMS[seed % len(FORMS)], draw.choice(FORMS)], [], []
    styles = [draw.getrandbits(16) for _ in range(2)]
    for number in range(draw.randint(4, 6)):
        form = draw.choice(forms)
        operands = tuple(draw.choice(pools[form.kind(argument)]) for argument in form.arguments)
        factor = draw.choice(pools["vector"]) if draw.random() < 0.3 else None
        steps.append(Step(form, operands, factor, draw.choice(styles), draw.random() < 0.15))
        made = [f"result{number}_{which}" for which in range(1 + ("residual" in form.arguments))]
        results += made
        pools["image"] += made

    # The loss depends on something: the last call's x is differentiated, and its result is used.
    last = steps[-1]
    x = f"{last.form.kind('x')}0"
    steps[-1], roles[x] = last._replace(operands=(x, *last.operands[1:]), stopped=False), ROLES[0]
    used = sorted({made[0], *(name for name in results if draw.random() < 0.6)})
    cotangents = {name: normal(SHAPES["image"], dtype, seed=draw.getrandbits(32)) for name in used}
    return Program(leaves, roles, steps, cotangents, seed)


def as_numpy(arrays, get=np.asarray):
    return {name: get(array) for name, array in arrays.items()}
