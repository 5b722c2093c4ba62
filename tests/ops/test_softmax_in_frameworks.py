"""The loss and dropout under torch's and JAX's transforms, and a value's newer methods."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checks import as_double, assert_close, normal
from fused_modes import (
    assert_all_near,
    first_order,
    forward_mode,
    hessian,
    in_every_jax_mode,
    jax_first_order,
    mapped,
    penalty,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from masks import oracle_mask
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import normcupy as nc
import normcupy.torch

LOGITS, LABELS = normal((4, 3, 16)), np.array([[0, 15, -100], [3, 3, 7]] * 2, np.int32)


def losses(labels):
    return lambda z: (
        nc.cross_entropy(z, labels, label_smoothing=0.1),
        nc.cross_entropy(z, labels, softcap=3.0, reduction="none"),
    )


def oracle(z):
    labels = torch.from_numpy(LABELS).long()
    picks = functional.one_hot(labels.clamp(min=0), 16) * (counted := labels >= 0)[..., None]
    smooth = 0.9 * picks + 0.1 / 16 * counted[..., None]
    capped = (z / 3).tanh() * 3
    return -(smooth * z.log_softmax(-1)).sum() / counted.sum(), -(
        picks * capped.log_softmax(-1)
    ).sum(-1)


def biased(function):
    return lambda z, bias: function(z + bias)


BIASED = [as_double(LOGITS), as_double(LOGITS[0, 0])]


@pytest.mark.parametrize("mode", [first_order, mapped, forward_mode, penalty, hessian])
def test_the_loss_in_torch(device, mode):
    z, labels = (torch.from_numpy(each).to(device) for each in (LOGITS, LABELS))
    found = mode(biased(losses(labels)), [z, z[0, 0]])
    assert_all_near(found, mode(biased(oracle), BIASED))


def test_the_loss_in_jax(device):
    z, labels = jax.device_put([LOGITS, LABELS], jax.devices(device)[0])
    for mode, found in in_every_jax_mode(biased(losses(labels)), [z, z[0, 0]]).items():
        assert_all_near(found, mode(biased(oracle), BIASED))


@pytest.mark.no_gpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_rows_are_not_gathered(kind):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    placed = jax.device_put([LOGITS, LABELS], NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        function = jax.jit(lambda z, labels: jax_first_order(losses(labels))(z))
        found = function(*placed)
        assert "all-gather" not in function.lower(*placed).compile().as_text()
    assert_all_near(found, first_order(oracle, [as_double(LOGITS)]))


class Step(torch.nn.Module):
    def forward(self, z, labels, key):
        return losses(labels)(nc.dropout(nc.softmax(z, axis=1), 0.25, key=key) * 8)


def step_oracle(key, z):
    return oracle(z.softmax(1) * as_double(oracle_mask(z.shape, 0.25, key)) * 8)


@pytest.mark.parametrize("way", ["aot_eager", "normcupy", "export", "checkpoint"])
def test_a_traced_or_checkpointed_step_takes_each_new_key(device, way):
    z, labels = (torch.from_numpy(each).to(device) for each in (LOGITS, LABELS))
    keys = [1, 2, 2**40]
    torch.compiler.reset()
    if way == "export":
        keys = [torch.tensor(key, device=device) for key in keys]
        step = torch.export.export(Step(), (z, labels, keys[0])).module()
    elif way == "checkpoint":
        step = functools.partial(checkpoint, Step(), use_reentrant=False)
    else:
        step = torch.compile(Step(), backend=way, fullgraph=True)
    for key in keys:
        found = first_order(functools.partial(lambda key, z: step(z, labels, key), key), [z])
        wanted = first_order(functools.partial(step_oracle, int(key)), [as_double(LOGITS)])
        assert_all_near(found, wanted)


def test_jax_keys(device):
    with jax.default_device(jax.devices(device)[0]):
        x = jnp.asarray(LOGITS)
        wanted = as_double(LOGITS * oracle_mask(x.shape, 0.3, 9))
        traced = jax.jit(lambda x, rate, key: nc.dropout(x, rate, key=key))
        for key in (9, jnp.array([9]), jax.random.key(9), jax.random.PRNGKey(9)):
            assert_close(np.asarray(nc.dropout(x, 0.3, key=key)), wanted)
            assert_close(np.asarray(traced(x, 0.3, key)), wanted)
        for key in (np.array(2**40 + 1), np.array([-3], np.int8), jnp.array(-3), jnp.uint8(200)):
            wanted = LOGITS * oracle_mask(x.shape, 0.3, key.item())
            assert_close(np.asarray(nc.dropout(x, 0.3, key=key)), wanted)
        keys = jax.random.split(jax.random.key(0), 2)
        both = jax.vmap(lambda key: nc.dropout(x, 0.3, key=key))(keys)
        for found, (high, low) in zip(both, jax.random.key_data(keys).tolist(), strict=True):
            assert_close(np.asarray(found), LOGITS * oracle_mask(x.shape, 0.3, high << 32 | low))
        with pytest.raises(ValueError, match="it must be one key"):
            nc.dropout(x, 0.3, key=keys)


@pytest.mark.no_gpu
@pytest.mark.parametrize("change", [lambda key: key + 1, lambda key: key.astype("int32")])
def test_jax_does_not_narrow_a_key_that_a_formula_computes(change):
    x, key = jnp.asarray(LOGITS), np.array(2**40 + 1)
    fused = nc.fuse(lambda x, key: nc.dropout(x, 0.3, key=change(key)))
    with pytest.raises(TypeError, match="compute it before the call"):
        fused(x, key)
    with jax.enable_x64(True):
        found = np.asarray(fused(x, key))
    assert_close(found, as_double(LOGITS * oracle_mask(x.shape, 0.3, int(change(key)))))


@pytest.mark.parametrize(("axis", "keepdims"), [(1, False), ((-2, 0), True), ((0, 1, 2), False)])
def test_logsumexp_of_an_empty_axis(device, axis, keepdims):
    def ours(x):
        return nc.logsumexp(x, axis=axis, keepdims=keepdims)

    x = torch.zeros(2, 0, 3, dtype=torch.float16, device=device, requires_grad=True)
    wanted, host = torch.logsumexp(x, axis, keepdims), x.detach().cpu().numpy()
    for run in (ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(run(x), wanted)
        assert torch.autograd.grad(run(x).sum(), x)[0].shape == x.shape
    for vjp, given in ((nc.vjp, host), (jax.vjp, jnp.asarray(host))):
        y, pullback = vjp(ours, given)
        np.testing.assert_array_equal(y, wanted.detach().cpu().numpy(), strict=True)
        assert pullback(np.ones_like(y))[0].shape == x.shape


def methods(x, low):
    return x.clip(0.0, 1.0), x.clip(low), x.var(-1, keepdims=True)


@pytest.mark.no_gpu
def test_clip_and_var_mean_what_each_framework_means():
    arrays = [np.array([[-1, 0, 0.5, 1, 2]], np.float32), np.array([0, 0, 1, 1, 0], np.float32)]
    fused = nc.fuse(methods)
    tensors = [*map(torch.from_numpy, arrays)]
    assert_all_near(first_order(fused, tensors), first_order(methods, tensors))
    given = jax.device_put(arrays, jax.devices("cpu")[0])
    wanted = [as_double(each) for each in jax_first_order(methods)(*given)]
    assert_all_near(jax_first_order(fused)(*given), wanted)
    assert_all_near(fused(*arrays), [as_double(each) for each in methods(*arrays)])


@pytest.mark.parametrize(
    "plain",
    [
        lambda x: x.clip(-0.1, 0.1),
        lambda x: x.clip(0.1),
        lambda x: x.clip(),
        lambda x: x.var(-1, keepdims=True, ddof=2),
    ],
)
def test_clip_and_var_follow_jax_at_rounded_bounds_at_nan_and_with_no_freedom(plain):
    x = jnp.array([[0.1, -0.1], [0.0, 5.0], [np.nan, 0.05]], jnp.float16)
    (y, pullback), (wanted, theirs) = (jax.vjp(f, x) for f in (nc.fuse(plain), plain))
    np.testing.assert_array_equal(y, wanted)
    if y.shape == x.shape:
        np.testing.assert_array_equal(pullback(jnp.ones_like(y))[0], theirs(jnp.ones_like(y))[0])


DROPOUTS = {
    "alone": functools.partial(nc.dropout, rate=0.25, key=3),
    "in a formula": nc.fuse(lambda x: nc.dropout(x, 0.25, key=3)),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_does_not_hold_its_input(device, name):
    factor = as_double(oracle_mask(LOGITS.shape, 0.25, 3))
    for _ in range(2):  # The second call takes the launchers that the first has made.
        x = torch.tensor(LOGITS, device=device, requires_grad=True)
        y = DROPOUTS[name](h := x * 1)
        h.zero_()
        assert_close(torch.autograd.grad(y.sum(), x)[0], factor)
    y = DROPOUTS[name](x)
    (slope,) = torch.autograd.grad(y.square().sum() / 2, x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], factor**2)

    with jax.default_device(jax.devices(device)[0]):
        y, pullback = jax.vjp(DROPOUTS[name], jnp.asarray(LOGITS))
        assert all(each.size < y.size for each in jax.tree.leaves(pullback))
        assert_close(np.asarray(pullback(jnp.ones_like(y))[0]), factor)


def test_a_rate_that_learns_gets_its_gradient():
    x, rate = (torch.tensor(each, requires_grad=True) for each in (LOGITS, 0.25))
    dx, drate = torch.autograd.grad(nc.dropout(x, rate, key=3).square().sum(), (x, rate))
    y = as_double(LOGITS * (factor := oracle_mask(LOGITS.shape, 0.25, 3)))
    assert_close(dx, 2 * y * as_double(factor))
    assert_close(drate, 2 * y.square().sum() / 0.75)
