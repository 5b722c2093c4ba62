"""A shard draws its own part of the whole array's mask. test_distributed.py has DTensors."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checks import as_double, normal
from fused_modes import assert_all_near, first_order, jax_first_order
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_calls import mesh_of
from masks import oracle_mask
from torch.nn import functional

import normcupy as nc
from normcupy._formula import shards
from normcupy._formula.text import parse
from normcupy._frameworks import mixed
from normcupy._frameworks.jax.decomposed import JaxLibrary
from normcupy._frameworks.torch.decomposed import TorchLibrary
from normcupy._ops import FUSED
from normcupy._ops.options import FusedOptions

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def dropped(x, key):
    return x * as_double(oracle_mask(x.shape, 0.25, key))


def check_sharded(kind, ours, oracle, arrays, specs, gathers=False):
    mesh = mesh_of(kind)
    placed = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax_first_order(ours)).lower(*placed).compile()
        assert_all_near(compiled(*placed), first_order(oracle, [*map(as_double, arrays)]))
    assert ("all-gather" in compiled.as_text()) == gathers


@pytest.mark.no_gpu
@KINDS
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((4, 3, 16), P(("model", "data"))),
        ((2, 6, 16), P("data", "model")),
        ((3, 2, 6), P(None, "model", "data")),
    ],
    ids=str,
)
def test_any_axes_may_be_cut(kind, shape, spec):
    def ours(x):
        return (nc.dropout(x, 0.25, key=7),)

    check_sharded(kind, ours, lambda x: (dropped(x, 7),), [normal(shape)], [spec])


@pytest.mark.no_gpu
@KINDS
def test_each_dropout_of_a_formula_counts_its_own_array(kind):
    @nc.fuse
    def ours(x, positions, weight):
        total = nc.dropout(x, 0.25, key=1) + nc.dropout(positions, 0.25, key=2)
        return nc.layer_norm(total, nc.dropout(weight, 0.25, key=3)), total

    def oracle(x, positions, weight):
        total = dropped(x, 1) + dropped(positions, 2)
        return functional.layer_norm(total, (16,), dropped(weight, 3)), total

    arrays = [normal(shape) for shape in [(4, 6, 16), (6, 16), (16,)]]
    check_sharded(kind, ours, oracle, arrays, [P("data", "model"), P("model"), P()])


@pytest.mark.no_gpu
@KINDS
@pytest.mark.parametrize("spec", [P("data"), P(None, None, "model")], ids=str)
def test_vmap_gives_each_sample_the_mask_of_one(kind, spec):
    def oracle(x):
        return (torch.stack([dropped(each, 7) for each in x]),)

    ours = jax.vmap(lambda x: (nc.dropout(x, 0.25, key=7),))
    check_sharded(kind, ours, oracle, [normal((4, 3, 4, 8))], [spec])


@pytest.mark.no_gpu
@KINDS
def test_forward_mode_draws_the_same_mask(kind):
    mesh, x = mesh_of(kind), normal((4, 6, 5))
    placed = jax.device_put(x, NamedSharding(mesh, P("data", "model")))
    with jax.set_mesh(mesh):
        found = jax.jit(lambda x: jax.jvp(lambda x: nc.dropout(x, 0.25, key=7), (x,), (x,)))(placed)
    assert_all_near(found, [dropped(as_double(x), 7)] * 2)


@pytest.mark.no_gpu
@KINDS
def test_a_formula_with_no_room_for_offsets_is_gathered(kind):
    ours = nc.fuse(lambda x, *more: (nc.dropout(x + sum(more), 0.25, key=7),))
    arrays, specs = [normal((4, 8)), *[normal((8,))] * 14], [P("data"), *[P()] * 14]
    check_sharded(kind, ours, lambda *a: (dropped(sum(a), 7),), arrays, specs, gathers=True)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("library", "make"), [(JaxLibrary(None), jnp.asarray), (TorchLibrary(None), torch.tensor)]
)
def test_offsets_pass_32_bits(library, make):
    whole, own, start = (6, 70001, 3 * 2**20 + 1), (3, 5, 11), (3, 69995, 22)
    starts = {a: shards.Start(make(start[a] // own[a]), own[a]) for a in range(3)}
    low, high, multiple = shards.offsets(library, whole, own, starts, 0, make(0))
    assert multiple == 1
    for i, j in itertools.product(range(3), range(5)):
        wanted = np.ravel_multi_index(np.add(start, (i, j, 0)), whole) - (i * 5 + j) * 11
        assert int(high[i, j, 0]) << 32 | int(low[i, j, 0]) == wanted


@pytest.mark.parametrize(("multiple", "start"), [(8, 2**35 - 16), (1, 2**35 - 13)])
def test_a_kernel_adds_the_offset_in_both_passes(backend, multiple, start):
    steps = "constant:536870912.0;constant:7.0;constant:0.0;integer:int32 2;integer:int32 3"
    formula = f"1;array:0;counter:0 0;{steps};integer:int32 4;is_kept 1 5 6 7;where 8 0 4"
    words = (backend.put(np.array(each, np.uint32)) for each in reversed(divmod(start, 2**32)))
    found = {"counter0": shards.Offsets(*words, multiple)}
    formula, more = shards.with_offsets(parse(f"{formula};result:float32 9"), found)

    def ours(x):
        return mixed.run_mixed(FUSED, {"x": x, **more}, FusedOptions(formula), ())["y0"]

    x = normal((3, 40))
    y, pull_back = nc.vjp(ours, backend.put(x))
    kept = oracle_mask((math.prod(x.shape) + start % 8,), 0.25, 7, start // 8 * 8)[start % 8 :]
    for each in (y, *pull_back(backend.put(x))):
        np.testing.assert_array_equal(backend.get(each), x * (kept.reshape(x.shape) > 0))
