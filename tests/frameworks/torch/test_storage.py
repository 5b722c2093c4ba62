"""Tensors whose storage is too small for them, and CPU tensors in a process without CUDA."""

import numpy as np
import pytest
import torch
from torch_calls import EACH_OP, assert_same, case, run_python, traced

import normcupy as nc

TOO_SMALL = {"expected_exception": ValueError, "match": "bytes of its storage"}


def offset_copy(tensor, offset):
    buffer = torch.zeros(offset + tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    return buffer[offset:].view(tensor.shape).copy_(tensor.detach())


def shrunken(tensor):
    """Copies whose storage is empty, or one element short, each with and without an offset."""
    for offset in (0, 64):
        for kept in (0, offset + tensor.numel() - 1):
            copy = offset_copy(tensor, offset)
            copy.untyped_storage().resize_(kept * tensor.itemsize)
            yield copy


@EACH_OP
@pytest.mark.parametrize("route", ["eager", "recorded", "operator"])
def test_every_input_is_checked(device, name, route):
    ours, expected, tensors = case(name, device)
    tensors = [tensor.detach().requires_grad_(route == "recorded") for tensor in tensors]
    function = traced(ours, tensors) if route == "operator" else ours
    for _ in range(2):  # the second round meets a cached launcher
        for place, tensor in enumerate(tensors):
            for small in shrunken(tensor):
                small.requires_grad_(tensor.requires_grad)
                with pytest.raises(**TOO_SMALL):
                    function(*tensors[:place], small, *tensors[place + 1 :])
        assert_same(function(*[offset_copy(t, 64) for t in tensors]), expected(*tensors))
        assert_same(function(*tensors), expected(*tensors))


def test_outputs_and_other_routes_are_checked(device):
    x, residual, out = torch.randn(3, 5, 8, device=device)
    subclass = type("Subclass", (torch.Tensor,), {})
    seen, before = x.as_subclass(subclass), out.clone()
    other = x.numpy() if device == "cpu" else __import__("cupy").from_dlpack(x)
    nc.add_rms_norm(x, residual, out=torch.empty_like(x), residual_out=torch.empty_like(x))
    for small in shrunken(x):
        for first in (x, seen, other):
            with pytest.raises(ValueError, match="residual_out needs"):
                nc.add_rms_norm(first, residual, out=out, residual_out=small)
            with pytest.raises(ValueError, match="residual needs"):
                nc.add_rms_norm(first, small, out=out)
        with pytest.raises(**TOO_SMALL):
            torch.vmap(nc.rms_norm)(small)
    assert torch.equal(out, before)
    negated = torch._neg_view(x.clone())
    negated.untyped_storage().resize_(0)
    with pytest.raises(**TOO_SMALL):
        nc.rms_norm(negated)


def test_a_first_call_notices_a_storage_that_is_a_little_short(device):
    x = torch.ones(3, 1237, device=device)
    x.untyped_storage().resize_(x.nbytes - 1)
    with pytest.raises(**TOO_SMALL):
        nc.rms_norm(x)


def test_a_weight_that_is_freed_before_the_backward_pass(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    values = torch.randn(8, device=device)
    weight = torch.nn.Parameter(values.clone())
    expected = torch.autograd.grad(torch.rms_norm(x.double(), [8], values.double(), 0).sum(), x)
    for _ in range(2):
        loss = nc.rms_norm(x, weight, eps=0).sum()
        weight.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="weight needs 32 bytes"):
            torch.autograd.grad(loss, x, retain_graph=True)
        weight.untyped_storage().resize_(32)
        weight.data.copy_(values)
        assert_same(torch.autograd.grad(loss, x)[0], expected[0])


@pytest.mark.parametrize("backend", ["inductor", "normcupy"])
def test_compiled_code_and_regions_check_every_call(device, backend):
    def step(x, weight):
        return nc.rms_norm(x, weight) if backend == "inductor" else (x * weight).tanh() * x

    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend)
    x, weight = torch.randn(2, 64, 64, device=device)
    x, weight = x.clone(), weight[0].clone()
    for _ in range(2):
        assert_same(compiled(x, weight), step(x.double(), weight.double()))
    x.untyped_storage().resize_(x.nbytes - 4)
    with pytest.raises(**TOO_SMALL):
        compiled(x, weight)


def test_a_repeat_backward_pass_checks_its_cotangent(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    y = nc.rms_norm(x)
    torch.autograd.grad(y, x, torch.ones_like(x), retain_graph=True)
    for small in shrunken(x):
        with pytest.raises(**TOO_SMALL):
            torch.autograd.grad(y, x, small, retain_graph=True)


@pytest.mark.parametrize("fault", ["shrunk", "nested"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_repeat_backward_pass_checks_the_statistics_that_a_hook_gives_back(device, fault):
    def spoil(tensor):
        if len(tensor) != 3 or tensor.numel() != 3:
            return tensor
        return [*shrunken(tensor)][1] if fault == "shrunk" else torch.nested.nested_tensor([tensor])

    def step(unpack):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            y = nc.rms_norm(x, eps=0)
        return torch.autograd.grad(y, x, x.detach().cos())[0]

    x = torch.randn(3, 8, device=device, requires_grad=True)
    expected = torch.autograd.grad(torch.rms_norm(x.double(), [8], None, 0), x, x.double().cos())
    torch.autograd.grad(nc.rms_norm(x, eps=0), x, x.detach().cos())
    assert_same(step(torch.Tensor.detach), expected[0])
    with pytest.raises((ValueError, TypeError), match=r"bytes of its storage|nested tensor"):
        step(spoil)


def test_broadcast_and_empty_tensors_need_little_storage(device):
    x = torch.full((1,), 3.0, device=device).expand(4, 8)
    for _ in range(2):
        assert_same(nc.rms_norm(x, eps=0), torch.ones(4, 8))
        assert nc.rms_norm(torch.ones(4, 8, device=device)[4:]).shape == (0, 8)


@pytest.mark.no_gpu
def test_a_cpu_tensor_is_not_asked_whether_it_is_pinned(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda *_: pytest.fail("that starts CUDA"))
    ours, expected, tensors = case("add_layer_norm", "cpu")
    assert_same(ours(*tensors), expected(*tensors))
    ours(*tensors).sum().backward()
    ones = np.ones((2, 8), "float32")
    assert_same(nc.rms_norm(torch.ones(2, 8), ones[0], eps=0), torch.ones(2, 8))
    assert (nc.rms_norm(ones, torch.ones(8), eps=0, out=torch.empty(2, 8)) == 1).all()


@pytest.mark.gpu
def test_cpu_tensors_in_a_child_forked_after_cuda_started():
    script = """
import os, torch, normcupy as nc
nc.rms_norm(torch.ones(2, 8, device="cuda"))
if not os.fork():
    x = torch.full((2, 8), 2.0)
    right = all((nc.rms_norm(each, x[0], eps=0) == 2).all() for each in (x, x.numpy()))
    os._exit(0 if right else 1)
assert os.wait()[1] == 0
"""
    run_python(script)
