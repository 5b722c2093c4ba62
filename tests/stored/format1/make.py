"""Wrote the files beside it; see ../README.md."""

import functools
import gzip
import io
import pickle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import contents
import jax
import numpy as np
import torch
from contents import BATCH, DIFFERENTIABLE, QUANTIZED, N
from torch.fx.experimental.proxy_tensor import make_fx

import normcupy as nc
import normcupy.torch
from normcupy._cuda import driver
from normcupy._cuda.device import H100

HERE = Path(__file__).parent


def examples(calls, make):
    return {
        label: {
            name: make([BATCH if size is N else size for size in shape], call.dtypes.get(name))
            for name, shape in call.shapes.items()
        }
        for label, call in calls.items()
    }


def apply(call, vmap, arrays):
    """The call's results, as a list."""
    if call.mapped:
        axes = {name: 0 if call.shapes[name][0] is N else None for name in arrays}
        return vmap(functools.partial(apply, call._replace(mapped=False), vmap), (axes,))(arrays)
    if call.flashinfer:
        wrapper = getattr(nc.compat.flashinfer, call.flashinfer)
        return [wrapper(*(arrays[name] for name in call.shapes), enable_pdl=False)]
    arguments = arrays | call.options
    if call.fp8 is not None:
        arguments["quantize"] = nc.FP8(**{"scale": arguments.pop("scale", None), **call.fp8})
    results = getattr(nc, call.function)(**arguments)
    return list(results) if isinstance(results, tuple) else [results]


def apply_all(calls, vmap, inputs):
    return {label: apply(call, vmap, inputs[label]) for label, call in calls.items()}


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def save_torch_program(name, module, example, dynamic=None):
    program = torch.export.export(module, (example,), dynamic_shapes=dynamic and (dynamic,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    saved = io.BytesIO()
    torch.export.save(program, saved)
    (HERE / f"{name}.pt2.gz").write_bytes(gzip.compress(saved.getvalue(), mtime=0))


def with_parameters(module):
    state = module.state_dict().items()
    module.load_state_dict({k: torch.tensor(contents.parameter(k, v.shape)) for k, v in state})
    return module


def make_torch_files():
    def ones(shape, dtype):
        return torch.ones(shape, dtype=getattr(torch, dtype or "float32"))

    batch = {0: torch.export.Dim("batch")}
    calls = {k: call for k, call in (DIFFERENTIABLE | QUANTIZED).items() if not call.mapped}
    dynamic = {
        label: {name: batch if shape[0] is N else None for name, shape in call.shapes.items()}
        for label, call in calls.items()
    }
    forward = Program(functools.partial(apply_all, calls, None))
    save_torch_program("forward", forward, examples(calls, ones), dynamic)

    def training_step(pair):
        inputs, cotangents = pair
        leaves = {
            label: {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
            for label, tensors in inputs.items()
        }
        results = apply_all(DIFFERENTIABLE, torch.vmap, leaves)
        gradients = {}
        for label, each in leaves.items():
            found = torch.autograd.grad(results[label], list(each.values()), cotangents[label])
            gradients[label] = dict(zip(each, found, strict=True))
        return results, gradients

    # make_fx records what autograd and vmap dispatch: the backward operators, and `batch`.
    inputs = examples(DIFFERENTIABLE, ones)
    pair = inputs, apply_all(DIFFERENTIABLE, torch.vmap, inputs)
    save_torch_program("backward", Program(make_fx(training_step)(pair)), pair)

    model = with_parameters(contents.model(torch.nn))
    report = nc.torch.patch(model)
    save_torch_program("patched", model, torch.ones(BATCH, 4, 4), batch)
    modules = {
        name: with_parameters(getattr(nc.torch, name)(*arguments, **keywords))
        for name, (arguments, keywords, _) in contents.MODULES.items()
    }
    torch.save({**modules, "model": model, "report": report}, HERE / "modules.pt")


def make_jax_files():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # locations hold this machine's paths
    for name, calls, vjp_order in (("trainable", DIFFERENTIABLE, 1), ("quantized", QUANTIZED, 0)):
        export = jax.export.export(
            jax.jit(functools.partial(apply_all, calls, jax.vmap)),
            platforms=("cpu", "cuda"),
            disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("normcupy")],
        )
        inputs = examples(calls, lambda shape, dtype: np.ones(shape, dtype or "float32"))
        # A program holds scratch for the cards that it was traced beside.
        with (
            mock.patch.object(
                jax, "local_devices", lambda **_: [SimpleNamespace(local_hardware_id=0)]
            ),
            mock.patch.object(driver, "device_facts", lambda _: H100),
        ):
            (HERE / f"{name}.jax").write_bytes(export(inputs).serialize(vjp_order))


def make_numpy_file():
    layers = {}
    for name, (arguments, keywords, call) in contents.LAYERS.items():
        layer = layers[name] = getattr(nc.nn, name)(*arguments, **keywords)
        for key in call.shapes.keys() - {"x"}:
            setattr(layer, key, contents.parameter(key, call.shapes[key]))
        layer(np.ones((BATCH, *call.shapes["x"][1:]), np.float32))
    weight, bias = (contents.parameter(key, (4,)) for key in ("weight", "bias"))
    others = {
        "Gradients": nc.nn.Gradients(weight, bias, None),
        "FP8": [nc.FP8("e5m2", block=8), nc.FP8(scale=0.25), nc.FP8(scale=weight[:, None])],
    }
    (HERE / "layers.pickle").write_bytes(pickle.dumps(layers | others))


if __name__ == "__main__":
    make_torch_files()
    make_jax_files()
    make_numpy_file()
