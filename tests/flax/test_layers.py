"""Our Flax layers against float64 and against Flax's own, and the recipe for Equinox."""

import inspect
import pickle
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from checks import BF16, as_double, assert_close, normal
from flax import linen, nnx, serialization

import normcupy.flax

NAMES = ("RMSNorm", "LayerNorm", "GroupNorm")
EACH_API = pytest.mark.parametrize("api", ["nnx", "linen"])
EACH_LAYER = pytest.mark.parametrize("name", NAMES)
OURS = {"nnx": normcupy.flax, "linen": normcupy.flax.linen}
FLAXS = {"nnx": nnx, "linen": linen}
SHAPE, GROUPS = (2, 3, 5, 12), 4


def seeded(seed):
    return lambda key, shape, dtype: jnp.asarray(normal(tuple(shape), seed=seed), dtype)


def functional(layers, api, name, x, **options):
    """The layer as `apply(parameters, x)`, and random parameters for it."""
    options = {"scale_init": seeded(1)} | options
    if name != "RMSNorm":
        options["bias_init"] = seeded(2)
    if name == "GroupNorm":
        options.setdefault("num_groups", GROUPS)
    if api == "linen":
        layer = getattr(layers[api], name)(**options)
        parameters = layer.init(jax.random.key(0), x).get("params", {})
        return lambda parameters, x, **k: layer.apply({"params": parameters}, x, **k), parameters
    features = np.prod([x.shape[axis] for axis in np.atleast_1d(options.get("feature_axes", -1))])
    graph, state = nnx.split(getattr(layers[api], name)(int(features), **options, rngs=nnx.Rngs(0)))
    return lambda parameters, x, **k: nnx.merge(graph, parameters)(x, **k), nnx.to_pure_dict(state)


def with_gradients(apply, parameters, x):
    y, pullback = jax.vjp(apply, parameters, x)
    return y, *pullback(jnp.asarray(normal(y.shape, BF16, seed=3), y.dtype))


@EACH_API
@EACH_LAYER
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_values_and_gradients_against_float64(on_device, api, name, dtype):
    # So small that any eps but Flax's 1e-6 shows.
    x = jnp.asarray(normal(SHAPE, dtype, scale=1e-3))
    apply, parameters = functional(OURS, api, name, x, param_dtype=dtype)
    y, gradients, dx = jax.jit(with_gradients, static_argnums=0)(apply, parameters, x)

    leaves = {key: as_double(a).requires_grad_() for key, a in {"x": x, **parameters}.items()}
    arrays = leaves["x"], leaves["scale"], leaves.get("bias")
    if name == "GroupNorm":
        expected, _ = oracle.group_norm(*arrays, num_groups=GROUPS, eps=1e-6, channel_axis=-1)
    else:
        expected, _ = oracle.row_norm(*arrays, centered=name == "LayerNorm", eps=1e-6)
    torch.autograd.backward(expected, as_double(normal(SHAPE, BF16, seed=3)))
    assert_close(np.asarray(y), expected)
    for key, found in {"x": dx, **gradients}.items():
        assert_close(np.asarray(found), leaves[key].grad, what=key)


ROW_OPTIONS = [
    {"epsilon": 0.5, "use_fast_variance": False},
    {"use_scale": False},
    {"reduction_axes": (1, 2, 3)},
    {"reduction_axes": (2, 1)},
    {"reduction_axes": 1, "feature_axes": 1},
    {"reduction_axes": -1, "feature_axes": (-2, -1)},
    {"reduction_axes": [-1, 3, 0], "feature_axes": (3, 1)},
]
GROUP_OPTIONS = [
    {"epsilon": 0.5, "use_bias": False},
    {"num_groups": None, "group_size": 6, "use_scale": False},
    {"reduction_axes": (1, 2, 3)},
]
# NNX's own GroupNorm fails or mixes up the groups unless x has exactly one batch axis.
OTHER_BATCHES = [{"reduction_axes": axes} for axes in (-1, (2, 3), (0, 1, 2, 3), (0, 2, 3), (1, 3))]


@EACH_API
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, options) for name in NAMES[:2] for options in ROW_OPTIONS),
        ("LayerNorm", {"use_bias": False}),
        *(("GroupNorm", options) for options in GROUP_OPTIONS + OTHER_BATCHES),
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_flax(on_device, api, name, options):
    x = jnp.asarray(normal(SHAPE))
    apply, parameters = functional(OURS, api, name, x, **options)
    reference = "linen" if name == "GroupNorm" and options in OTHER_BATCHES else api
    exact = options | {"use_fast_variance": False}  # the fast one cancels, and ours does not
    theirs, their_parameters = functional(FLAXS, reference, name, x, **exact)
    jax.tree.map(np.testing.assert_array_equal, parameters, their_parameters)
    run = jax.jit(with_gradients, static_argnums=0)
    jax.tree.map(
        lambda found, expected: np.testing.assert_allclose(
            found, expected, 2e-5, 2e-5, strict=True
        ),
        run(apply, parameters, x),
        run(theirs, parameters, x),
    )


@EACH_API
@EACH_LAYER
@pytest.mark.parametrize(
    ("x_dtype", "options"),
    [
        ("bfloat16", {}),
        ("bfloat16", {"dtype": "bfloat16"}),
        ("bfloat16", {"use_scale": False}),
        ("float32", {"dtype": "bfloat16"}),
        ("float16", {"param_dtype": "bfloat16"}),
        ("float16", {"dtype": "bfloat16"}),
        ("int32", {}),
        ("int32", {"param_dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_dtypes_are_promoted_and_rounded_as_in_flax(api, name, x_dtype, options):
    x = jnp.asarray(normal(SHAPE, scale=300), x_dtype)
    apply, parameters = functional(OURS, api, name, x, **options)
    found = apply(parameters, x)
    expected = functional(FLAXS, api, name, x, **options)[0](parameters, x)
    assert found.dtype == expected.dtype
    if found.dtype == jnp.float32:
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5)
    else:  # rounding an operand that Flax does not, or the reverse, changes about a third
        assert (found != expected).mean() < 0.01


@EACH_API
@EACH_LAYER
def test_x_reaches_the_kernel_without_being_widened(api, name):
    x = jnp.ones(SHAPE[1:], BF16)
    apply, parameters = functional(OURS, api, name, x)
    program = jax.make_jaxpr(apply)(parameters, x)
    assert [eqn.outvars[0].aval.shape for eqn in program.eqns].count(x.shape) == 1


@EACH_API
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_heads_are_left_to_xla_in_inference_alone(on_device, api, dtype):
    x = jnp.asarray(normal(SHAPE, dtype, scale=1e-3))
    apply, parameters = functional(OURS, api, "RMSNorm", x, param_dtype=dtype)

    def calls_us(function, *arguments):
        return "custom_call" in jax.jit(function).lower(*arguments).as_text()

    assert not calls_us(apply, parameters, x)
    assert calls_us(apply, parameters, x[0])
    assert calls_us(partial(with_gradients, apply), parameters, x)

    scale = as_double(parameters["scale"])
    expected, _ = oracle.row_norm(as_double(x), scale, centered=False, eps=1e-6)
    assert_close(np.asarray(apply(parameters, x)), expected)
    overflowing = np.isnan(apply(parameters, x.at[0, 0, 0, 0].set(1e30)).astype("float32"))
    assert overflowing[0, 0, 0].all()
    assert overflowing.sum() == SHAPE[-1]
    with pytest.raises(ValueError, match="eps"):
        functional(OURS, api, "RMSNorm", x, epsilon=-1.0)[0](parameters, x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(f, 0),
        lambda f: jax.grad(f, 1),
        lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
        lambda f: lambda p, x: jax.vmap(jax.grad(f), (None, 0))(p, jnp.stack([x, x + 1])),
        lambda f: jax.hessian(f),
    ],
    ids=["frozen x", "frozen scale", "checkpoint", "vmap", "hessian"],
)
def test_a_norm_of_heads_differentiates_as_flaxs(on_device, transform):
    def derivative(layers):
        apply, parameters = functional(layers, "linen", "RMSNorm", x)
        return jax.jit(transform(lambda p, x: jnp.sin(apply(p, x)).sum()))(parameters, x)

    x = jnp.asarray(normal(SHAPE))
    check = partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)
    jax.tree.map(check, derivative(OURS), derivative(FLAXS))


@EACH_LAYER
def test_a_promotion_of_the_users_own_is_followed(name):
    def coarse(arrays, dtype):
        return tuple(None if array is None else array.round().astype(BF16) for array in arrays)

    x = jnp.asarray(normal(SHAPE, scale=3))
    apply, parameters = functional(OURS, "nnx", name, x, promote_dtype=coarse)
    expected = functional(FLAXS, "nnx", name, x, promote_dtype=coarse)[0](parameters, x)
    found = apply(parameters, x)
    assert found.dtype == BF16
    assert (found != expected).mean() < 0.01


@EACH_API
@EACH_LAYER
def test_the_constructor_is_flaxs(api, name):
    ours, theirs = (
        inspect.signature(getattr(layers[api], name).__init__).parameters
        for layers in (OURS, FLAXS)
    )
    assert list(ours) == list(theirs)
    assert all(ours[key].default == theirs[key].default for key in ours if key != "parent")


def test_a_linen_model_loads_flaxs_checkpoint():
    def model(layers):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                boxed = linen.with_partitioning(seeded(1), (None,))
                x = layers.RMSNorm(scale_init=boxed)(linen.Dense(12)(x))
                x = layers.LayerNorm(bias_init=seeded(2))(x)
                return layers.GroupNorm(GROUPS, scale_init=seeded(3))(x)

        return Model()

    x, ours, theirs = jnp.asarray(normal(SHAPE)), model(normcupy.flax.linen), model(linen)
    trained = linen.unbox(theirs.init(jax.random.key(0), x))
    fresh = ours.init(jax.random.key(1), x)
    loaded = serialization.from_bytes(linen.unbox(fresh), serialization.to_bytes(trained))
    assert isinstance(fresh["params"]["RMSNorm_0"]["scale"], linen.Partitioned)
    np.testing.assert_allclose(ours.apply(loaded, x), theirs.apply(trained, x), 1e-5, 1e-5)


def test_an_nnx_model_loads_flaxs_checkpoint_and_trains(tmp_path):
    optax, orbax = pytest.importorskip("optax"), pytest.importorskip("orbax.checkpoint")

    def model(layers, seed):
        settings = {"scale_init": seeded(seed), "rngs": nnx.Rngs(seed)}
        return nnx.Sequential(
            layers.RMSNorm(12, **settings),
            layers.LayerNorm(12, **settings),
            layers.GroupNorm(12, GROUPS, **settings),
        )

    x, ours, theirs = jnp.asarray(normal(SHAPE)), model(normcupy.flax, 1), model(nnx, 2)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(theirs))
        checkpointer.wait_until_finished()
        nnx.update(ours, checkpointer.restore(tmp_path / "state", nnx.state(ours)))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).mean())(model))

    for each in (ours, theirs):
        step(each, nnx.Optimizer(each, optax.sgd(1.0), wrt=nnx.Param))
    np.testing.assert_allclose(ours(x), theirs(x), 1e-4, 1e-4)


@EACH_LAYER
def test_a_pickle_names_the_public_class(name):
    assert b"_nnx" not in pickle.dumps(getattr(normcupy.flax, name))


@EACH_API
@EACH_LAYER
def test_what_cannot_be_served_is_refused(api, name):
    x = jnp.ones(SHAPE)
    refused = [{"axis_name": "devices"}, {"axis_index_groups": [[0, 1]]}]
    for options in refused + [{"force_float32_reductions": False}] * (api == "linen"):
        with pytest.raises(ValueError, match=f"{name} does not support {next(iter(options))}"):
            functional(OURS, api, name, x, **options)
    apply, parameters = functional(OURS, api, name, x)
    with pytest.raises(ValueError, match="does not support mask"):
        apply(parameters, x, mask=x > 0)
    with pytest.raises(TypeError, match="complex"):
        apply(parameters, x.astype("complex64"))


@EACH_API
@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("LayerNorm", {"reduction_axes": 4}, "reduction_axes"),
        ("GroupNorm", {"reduction_axes": (1, 2)}, "last axis"),
        ("GroupNorm", {"num_groups": 5}, "divide"),
        ("GroupNorm", {"num_groups": None, "group_size": 5}, "group.size"),
        ("GroupNorm", {"group_size": 3}, "num_groups=None"),
    ],
)
def test_bad_options_raise(api, name, options, words):
    x = jnp.ones(SHAPE)
    with pytest.raises(ValueError, match=words):
        apply, parameters = functional(OURS, api, name, x, **options)
        apply(parameters, x)


@EACH_API
@EACH_LAYER
def test_a_sharded_batch_is_not_gathered(api, name):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    x = jnp.asarray(normal(SHAPE))
    apply, parameters = functional(OURS, api, name, x)
    expected = apply(parameters, x)
    with jax.set_mesh(mesh):
        parameters, x = jax.device_put(parameters, jax.P()), jax.device_put(x, jax.P("data"))
        program = jax.jit(apply).lower(parameters, x).compile()
        assert "all-gather" not in program.as_text()
        np.testing.assert_allclose(program(parameters, x), expected, 1e-5, 1e-5)


@EACH_LAYER
def test_the_docs_recipe_for_equinox(on_device, name, tmp_path):
    eqx = pytest.importorskip("equinox")
    page = (Path(__file__).parents[2] / "docs/jax.md").read_text()
    recipe = {"nc": normcupy, "jax": jax, "jnp": jnp}
    exec(re.search(r"```python\n(import equinox.*?)```", page, re.DOTALL)[1], recipe)
    arguments = (GROUPS, 12) if name == "GroupNorm" else ((12, 5),)
    theirs = getattr(eqx.nn, name)(*arguments)
    theirs = jax.tree.map(lambda leaf: jnp.asarray(normal(leaf.shape)), theirs)
    eqx.tree_serialise_leaves(tmp_path / "weights", theirs)
    ours = eqx.tree_deserialise_leaves(tmp_path / "weights", recipe[f"Equinox{name}"](*arguments))

    x = jnp.asarray(normal((3, 12, 5), scale=1e-2))  # so small that eps shows
    found, expected = (
        jax.tree.leaves(with_gradients(lambda layer, x: jax.vmap(layer)(x), each, x))
        for each in (ours, theirs)
    )
    assert len(found) == 4
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * float(abs(b).max()))
    for state in (None, eqx.nn.State(theirs)):
        for y, returned in (ours(x[0], state), ours(x[0], state=state, key=None)):
            assert returned is state and (y == ours(x[0])).all()


@pytest.mark.no_gpu
def test_linens_layers_do_not_need_nnx():
    script = """
import sys
sys.modules["flax.nnx"] = None
import jax, pytest
from normcupy.flax.linen import RMSNorm
y, _ = RMSNorm(epsilon=0).init_with_output(jax.random.key(0), jax.numpy.full((2, 8), 3.0))
assert abs(y - 1).max() < 1e-6
with pytest.raises(ImportError):
    from normcupy.flax import RMSNorm
"""
    subprocess.run([sys.executable, "-c", script], check=True)
