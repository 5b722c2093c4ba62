"""Our ops on torch's tensors, beside the oracle's."""

import itertools
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from cases import CASES
from checks import assert_close
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import normcupy as nc

EACH_OP = pytest.mark.parametrize("name", CASES)


def case(name, device, dtype=torch.float32, batch=()):
    """Our function and the oracle's, each with one result, and tensors for them."""
    shapes, options = CASES[name]
    function, keys = getattr(nc, name), tuple(shapes)
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(*batch, *shape, generator=generator) for shape in shapes.values()]

    def ours(*tensors):
        result = function(**dict(zip(keys, tensors, strict=True)), **options)
        return result[0] + result[1] if "residual" in keys else result

    def expected(*tensors):
        arrays = {key: tensor.double().cpu() for key, tensor in zip(keys, tensors, strict=True)}
        return oracle.one_result(name, arrays, options)

    return ours, expected, [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def assert_same(ours, expected):
    assert_close(ours.detach().cpu().numpy(), expected.detach().cpu().double())


def assert_trains_alike(ours, expected, tensors):
    found = []
    for function in (ours, expected):
        y = function(*tensors)
        found.append((y, *torch.autograd.grad(y.sin().sum(), tensors)))
    for pair in zip(*found, strict=True):
        assert_same(*pair)


def check_a_write_through_out(device):
    x, weight = torch.ones(2, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    product = x * weight
    nc.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()


def check_repeat_calls(device):
    buffer = torch.randn(3, 65, device=device)
    x, weight, bias = (row[:64].clone().view(8, 8) for row in buffer)
    variants = [
        (x, weight),
        (x, weight, bias),
        (x, None, bias),
        (x, x),
        (x.T, weight),
        (x, weight[0]),
        (x, weight.double()),
        (buffer[0, 1:].view(8, 8), weight),
        (x, torch._neg_view(weight)),
        (x, nn.Parameter(weight)),
        (x, weight.clone().requires_grad_()),
        (x.clone().requires_grad_(), weight),
    ]
    for records, tensors in itertools.product((False, True, False), variants * 2):
        with torch.set_grad_enabled(records):
            y = nc.rms_norm(*tensors, eps=1e-3)
            doubles = [t if t is None else t.double().cpu() for t in tensors]
            expected = oracle.row_norm(*doubles, centered=False, eps=1e-3)[0]
        assert_same(y, expected)
        assert y.requires_grad == expected.requires_grad


def exported(function, tensors):
    module = type("Model", (nn.Module,), {"forward": lambda self, tensors: function(*tensors)})()
    program = torch.export.export(module, (list(tensors),)).module()
    return lambda *tensors: program(list(tensors))


def traced(function, tensors):
    return make_fx(lambda *given: function(*given))(*tensors)


def run_python(script):
    here = Path(__file__).parent
    folders = here.parents[1], here
    paths = f"import sys; sys.path[:0] = {list(map(str, folders))}\n"
    done = subprocess.run([sys.executable, "-c", paths + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
