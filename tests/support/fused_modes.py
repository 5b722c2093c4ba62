"""Derivatives of a function with several results, in each mode of torch and of JAX."""

import jax
import numpy as np
import torch
from checks import F32
from formulas import assert_near
from torch import func


def loss_of(function, sin=torch.sin):
    return lambda *arrays: sum(sin(each).sum() for each in function(*arrays))


def assert_all_near(found, wanted, terms=200):
    assert len(found) == len(wanted)
    for place, (a, b) in enumerate(zip(found, wanted, strict=True)):
        a = a if isinstance(a, torch.Tensor) else np.asarray(a)
        assert_near(a, b.cpu(), f"array {place}", F32, terms)


def first_order(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    results = function(*leaves)
    return *results, *torch.autograd.grad(loss_of(lambda: results)(), leaves)


def mapped(function, tensors):
    """Over the last argument alone."""
    stacked = [*tensors[:-1], torch.stack([tensors[-1], tensors[-1] / 2])]
    axes = (*[None] * (len(tensors) - 1), 0)
    return func.vmap(func.grad(loss_of(function), (0, len(tensors) - 1)), axes)(*stacked)


def forward_mode(function, tensors):
    return func.jvp(function, tuple(tensors), tuple(each.cos() for each in tensors))[1]


def penalty(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    gradients = torch.autograd.grad(loss_of(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(each.tanh().sum() for each in gradients) / 8, leaves)


def hessian(function, tensors):
    return [func.hessian(loss_of(function), len(tensors) - 1)(*tensors)]


def jax_first_order(function):
    def both(*arrays):
        gradients = jax.grad(loss_of(function, jax.numpy.sin), range(len(arrays)))(*arrays)
        return *function(*arrays), *gradients

    return both


def in_every_jax_mode(function, given):
    """Each mode's results, under the function that gives the same in torch."""
    loss, last = loss_of(function, jax.numpy.sin), len(given) - 1
    stacked = [*given[:-1], jax.numpy.stack([given[-1], given[-1] / 2])]
    return {
        first_order: jax.jit(jax_first_order(function))(*given),
        mapped: jax.vmap(jax.grad(loss, (0, last)), (*[None] * last, 0))(*stacked),
        forward_mode: jax.jvp(function, given, [jax.numpy.cos(each) for each in given])[1],
        hessian: [jax.jit(jax.hessian(loss, last))(*given)],
    }
