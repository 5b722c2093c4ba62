"""Random programs under each kind of differentiation, one after another in one process.

Several are recorded before any is pulled back, and they share their transformed functions.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checks import F64, as_double, assert_close
from programs import as_numpy, program
from torch.utils.checkpoint import checkpoint

import normcupy as nc

GROUP = 4


def each_group(count):
    return pytest.mark.parametrize("first", range(0, count, GROUP))


def check_together(first, record):
    """`record(program)` runs one forward, and gives a function for its results and gradients."""
    programs = [program(seed) for seed in range(first, first + GROUP)]
    for each, finish in [(each, record(each)) for each in programs]:
        each.check(*finish())


def pick(choices, style):
    return choices[style % len(choices)]


def scanned(function):
    """x is carried, so from the second round on it depends on all that is differentiated."""

    def twice(x, *others):
        def body(carried, _):
            results = function(carried, *others)
            return carried + 0 * results[0].sum(), results

        return tuple(each.mean(0) for each in jax.lax.scan(body, x, length=2)[1])

    return twice


def mapped(vmap, stack):
    """Over two copies of the last argument."""

    def transform(function):
        def twice(*arrays):
            results = vmap(lambda last: function(*arrays[:-1], last))(stack([arrays[-1]] * 2))
            return tuple(each.mean(0) for each in results)

        return twice

    return transform


JAX_MAPPED = mapped(jax.vmap, jnp.stack)
JAX_CALLS = [
    (),
    (jax.jit,),
    (jax.checkpoint,),
    (scanned,),
    (JAX_MAPPED,),
    (jax.checkpoint, scanned),
    (jax.jit, JAX_MAPPED, jax.checkpoint),
]


@functools.cache
def transformed(form, transforms):
    return functools.reduce(lambda function, transform: transform(function), transforms, form.ours)


def jax_loss(program):
    """A program's arguments, and its loss as a function of them."""

    def run(step, arrays):
        results = transformed(step.form, pick(JAX_CALLS, step.style))(*arrays)
        return jax.lax.stop_gradient(results) if step.stopped else results

    whole = pick([jax.jit, lambda f: f, lambda f: jax.jit(jax.checkpoint(f))], program.style)
    arguments, constants = program.arrays(jnp.asarray)
    return arguments, whole(
        lambda given: program.loss(given, constants, run, jax.lax.stop_gradient)
    )


@each_group(24)
def test_jax(device, first):
    def record(program):
        with jax.enable_x64(program.dtype == F64):
            arguments, function = jax_loss(program)
            loss, pullback, results = jax.vjp(function, arguments, has_aux=True)

        def finish():
            with jax.enable_x64(program.dtype == F64):
                return as_numpy(results), as_numpy(pullback(jnp.ones_like(loss))[0])

        return finish

    with jax.default_device(jax.devices(device)[0]):
        check_together(first, record)


def tangents_of_results(ad, function, arguments, direction):
    return ad.jvp(lambda given: function(given)[1], (arguments,), (direction,))[1]


def forward_over_reverse(ad, function, arguments, direction):
    return ad.jvp(ad.grad(function, has_aux=True), (arguments,), (direction,))[1]


def reverse_over_reverse(ad, function, arguments, direction):
    return ad.vjp(ad.grad(function, has_aux=True), arguments, has_aux=True)[1](direction)


@pytest.mark.parametrize("seed", range(6))
def test_jax_forward_mode_and_second_order(device, seed):
    derivative = pick([tangents_of_results, forward_over_reverse, reverse_over_reverse], seed // 2)
    each = program(seed)
    direction = {name: array[::-1].copy() for name, array in each.arrays(np.asarray)[0].items()}

    def run(step, arrays):
        return [y.detach() if step.stopped else y for y in step.form.formula(*arrays)]

    leaves, constants = each.arrays(as_double)
    exact = functools.partial(each.loss, constants=constants, run=run, stop=torch.Tensor.detach)
    expected = derivative(
        torch.func, exact, leaves, {k: as_double(v) for k, v in direction.items()}
    )
    with jax.default_device(jax.devices(device)[0]), jax.enable_x64(each.dtype == F64):
        arguments, function = jax_loss(each)
        found = jax.jit(functools.partial(derivative, jax, function))(arguments, direction)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_close(np.asarray(a), b, what=str(each), steps=len(each.steps))


def checkpointed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


TORCH_MAPPED = mapped(torch.func.vmap, torch.stack)


def torch_loss(program, device, calls):
    """A program's arguments, and its loss as a function of them."""
    arguments, constants = program.arrays(lambda array: torch.tensor(array, device=device))
    functions = {step: transformed(step.form, pick(calls, step.style)) for step in program.steps}

    def run(step, arrays):
        with torch.set_grad_enabled(not step.stopped):
            return functions[step](*arrays)

    return arguments, lambda given: program.loss(given, constants, run, torch.Tensor.detach)


def from_torch(*groups):
    return [as_numpy(group, lambda tensor: tensor.numpy(force=True)) for group in groups]


def recorded_by_autograd(arguments, function):
    leaves = [tensor.requires_grad_() for tensor in arguments.values()]
    loss, results = function(arguments)

    def finish():
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return from_torch(results, dict(zip(arguments, gradients, strict=True)))

    return finish


@each_group(48)
def test_torch(device, first):
    def record(program):
        calls = [(), (), (checkpointed,), (TORCH_MAPPED,), (TORCH_MAPPED, checkpointed)]
        arguments, function = torch_loss(program, device, calls)
        whole = pick([lambda f: f, lambda f: f, checkpointed], program.style)
        return recorded_by_autograd(arguments, whole(function))

    check_together(first, record)


@each_group(24)
def test_torch_func(device, first):
    def record(program):
        arguments, function = torch_loss(program, device, [(), (TORCH_MAPPED,)])
        loss, pullback, results = torch.func.vjp(function, arguments, has_aux=True)
        return lambda: from_torch(results, pullback(torch.ones_like(loss))[0])

    check_together(first, record)


@pytest.mark.parametrize("first", [3, 7])
def test_torch_compile(device, first):
    def record(program):
        arguments, function = torch_loss(program, device, [()])
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)
        return recorded_by_autograd(arguments, compiled)

    torch.compiler.reset()
    check_together(first, record)


@each_group(48)
def test_nc_grad(real_backend, first):
    def run(step, arrays):
        results = step.form.ours(*arrays)
        return map(nc.stop_gradient, results) if step.stopped else results

    def record(program):
        arguments, constants = program.arrays(real_backend.put)
        _, pullback, results = nc.vjp(
            lambda given: program.loss(given, constants, run, nc.stop_gradient),
            arguments,
            has_aux=True,
        )
        one = real_backend.put(program.dtype.type(1)[...])
        return lambda: [as_numpy(each, real_backend.get) for each in (results, pullback(one)[0])]

    check_together(first, record)
