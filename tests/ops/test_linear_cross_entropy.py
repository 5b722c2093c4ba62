"""The linear layer's loss in each framework, against torch's own ops in float64."""

import functools
import io
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from backends import Producer, needs_gigabytes
from checks import as_double
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_calls import mesh_of, reloaded
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import normcupy as nc
from normcupy._linear_loss import chunks

RANDOM = np.random.default_rng(0)
X, WEIGHT, BIAS = (RANDOM.normal(size=s).astype("f4") / 2 for s in [(4, 5, 8), (19, 8), (19,)])
LABELS = RANDOM.integers(19, size=(4, 5), dtype="i4")
LABELS[1, 2:] = -100
ARRAYS = X, WEIGHT, BIAS
EVERYTHING = {"label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.01}
REDUCTIONS = pytest.mark.parametrize("reduction", ["mean", "none"])
# Products round the logits, their gradient and the result, and a scaled result is rounded again.
TOLERANCE = {"float64": 1e-13, "float32": 2e-6, "bfloat16": 2**-7, "float16": 2**-10}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Twenty rows make two chunks of eight, and one of four."""
    for name, value in {"CHUNK_ROWS": 8, "CHUNK_LOGITS": 0, "ROW_MULTIPLE": 4}.items():
        monkeypatch.setattr(chunks, name, value)


def oracle(x, weight, labels, bias=None, *, softcap=None, z_loss=0, reduction="mean", **options):
    z, labels = functional.linear(x, weight, bias), torch.as_tensor(labels).long()
    z = (z / softcap).tanh() * softcap if softcap else z
    rows = z.reshape(-1, z.shape[-1]), labels.flatten()
    losses = functional.cross_entropy(*rows, reduction="none", **options).view(labels.shape)
    counted = labels != options.get("ignore_index", -100)
    losses = losses + z_loss * z.logsumexp(-1).square() * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def loss_of(function, labels=LABELS, **options):
    return lambda x, weight, bias=None: function(x, weight, labels, bias, **options)


def cotangent_of(loss):
    return np.cos(np.arange(1.0, math.prod(loss.shape) + 1)).reshape(loss.shape) * 3


def in_torch(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    loss = function(*leaves)
    return loss, *torch.autograd.grad(loss, leaves, torch.tensor(cotangent_of(loss)).to(loss))


def by_vjp(vjp, put, function, *arrays):
    loss, pull_back = vjp(function, *arrays)
    return loss, *pull_back(put(np.array(cotangent_of(loss), loss.dtype)))


in_jax = functools.partial(by_vjp, jax.vjp, jnp.asarray)


def double(array):
    if isinstance(array, torch.Tensor):
        return array.detach().cpu().double()
    return as_double(np.array(array.get() if hasattr(array, "get") else array))


def assert_near(found, expected, dtype="float32"):
    for ours, theirs in zip(map(double, found), expected, strict=True):
        assert ours.shape == theirs.shape
        assert torch.equal(ours.isnan(), theirs.isnan())
        error = (ours - theirs).nan_to_num().norm()
        assert error <= TOLERANCE[dtype] * theirs.nan_to_num().norm()


def check(found, arrays=ARRAYS, labels=LABELS, dtype="float32", **options):
    expected = in_torch(loss_of(oracle, labels, **options), map(double, arrays))
    assert_near(found, expected, dtype)
    assert [each.dtype for each in found[1:]] == [each.dtype for each in arrays]


def tensors(device="cpu", dtype="float32"):
    floats = [torch.tensor(each).to(device, getattr(torch, dtype)) for each in ARRAYS]
    return floats, torch.tensor(LABELS, device=device)


@pytest.mark.parametrize(
    ("dtype", "count", "options"),
    [
        ("float64", 3, EVERYTHING),
        ("float32", 2, {"reduction": "none"}),
        ("bfloat16", 2, {"reduction": "sum"}),
        ("float16", 3, {}),
    ],
)
def test_numpy_and_cupy(backend, dtype, count, options):
    given = [each.astype(getattr(ml_dtypes, dtype, dtype)) for each in ARRAYS[:count]]
    ours = loss_of(nc.linear_cross_entropy, backend.put(LABELS), **options)
    arrays = [*map(backend.put, given)]
    found = by_vjp(nc.vjp, backend.put, ours, *arrays)
    check(found, given, dtype=dtype, **options)
    assert_near([ours(*arrays)], [double(found[0])])


def test_a_wide_rows_gradient_takes_the_place_of_its_logits(any_backend):
    weight = np.random.default_rng(1).normal(size=(50257, 8)).astype("f4")
    given = [each.astype(ml_dtypes.bfloat16) for each in (X[0, :3], weight, weight[:, 0])]
    labels = np.array([50256, -100, 31000])
    ours = loss_of(nc.linear_cross_entropy, any_backend.put(labels))
    found = by_vjp(nc.vjp, any_backend.put, ours, *map(any_backend.put, given))
    check(found, given, labels, "bfloat16")


def test_the_tape_keeps_what_a_constant_held():
    def function(x):
        weight, labels = WEIGHT.copy(), LABELS.copy()
        losses = nc.linear_cross_entropy(x, weight, labels, reduction="none")
        weight[:], labels[:] = 0, 0
        return losses

    expected = in_torch(loss_of(oracle, reduction="none"), map(double, ARRAYS[:2]))
    assert_near(by_vjp(nc.vjp, np.asarray, function, X), expected[:2])


@REDUCTIONS
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_torch(device, dtype, reduction):
    floats, labels = tensors(device, dtype)
    options = EVERYTHING | {"reduction": reduction}
    found = in_torch(loss_of(nc.linear_cross_entropy, labels, **options), floats)
    assert found[0].dtype == (torch.float64 if dtype == "float64" else torch.float32)
    check(found, floats, dtype=dtype, **options)


@pytest.mark.parametrize(("dtype", "reduction"), [("float32", "none"), ("bfloat16", "mean")])
def test_jax(on_device, dtype, reduction):
    arrays, options = [jnp.asarray(a, dtype) for a in ARRAYS], EVERYTHING | {"reduction": reduction}
    ours = loss_of(nc.linear_cross_entropy, **options)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(functools.partial(in_jax, ours))(*arrays)
        assert_near([ours(*arrays)], [double(found[0])])
    check(found, arrays, dtype=dtype, **options)


def run_numpy(arrays, labels, **options):
    return by_vjp(nc.vjp, np.asarray, loss_of(nc.linear_cross_entropy, labels, **options), *arrays)


def run_torch(arrays, labels, **options):
    ours = loss_of(nc.linear_cross_entropy, torch.tensor(labels), **options)
    return [each.detach().numpy() for each in in_torch(ours, map(torch.tensor, arrays))]


def run_jax(arrays, labels, **options):
    with jax.default_matmul_precision("highest"):
        ours = loss_of(nc.linear_cross_entropy, labels, **options)
        return in_jax(ours, *map(jnp.asarray, arrays))


EACH_FRAMEWORK = pytest.mark.parametrize("run", [run_numpy, run_torch, run_jax])


@EACH_FRAMEWORK
@pytest.mark.parametrize("rows", [4, 0])
def test_no_label_that_counts_gives_nan_and_gradients_of_zero(run, rows):
    loss, *gradients = run((X[:rows], WEIGHT, BIAS), np.full_like(LABELS[:rows], -100))
    assert np.isnan(loss)
    assert [each.shape for each in gradients] == [X[:rows].shape, WEIGHT.shape, BIAS.shape]
    assert not any(each.any() for each in gradients)


@EACH_FRAMEWORK
def test_one_row_mixed_dtypes_and_a_masked_class(run):
    arrays = X[0, 0].astype("f2"), WEIGHT, np.where(np.arange(19) == 0, -np.inf, BIAS)
    check(run(arrays, np.array(3)), arrays, np.array(3), "float16")


@EACH_FRAMEWORK
def test_a_label_out_of_range_spoils_its_own_row(run):
    labels = LABELS.copy()
    labels[0, 0] = 19
    losses, dx, _ = run(ARRAYS[:2], labels, reduction="none")
    assert np.array_equal(np.isnan(losses), labels == 19)
    assert np.array_equal(np.isnan(dx).any(-1), labels == 19)


def test_one_rows_label_may_be_a_numpy_scalar():
    expected = oracle(double(X[0, 0]), double(WEIGHT), LABELS[0, 0])
    assert_near([nc.linear_cross_entropy(X[0, 0], WEIGHT, LABELS[0, 0])], [expected])
    assert_near([nc.cross_entropy(WEIGHT @ X[0, 0], LABELS[0, 0])], [expected])


@REDUCTIONS
def test_the_loss_may_be_updated_in_place(reduction):
    floats, labels = tensors()
    ours, plain = (
        loss_of(f, labels, reduction=reduction) for f in (nc.linear_cross_entropy, oracle)
    )
    expected = in_torch(lambda *given: plain(*given).div_(4), map(double, floats))
    assert_near(in_torch(lambda *given: ours(*given).div_(4), floats), expected)


@REDUCTIONS
def test_a_vectorized_jacobian(device, reduction):
    def jacobian(function, floats, labels):
        loss = loss_of(function, labels, reduction=reduction)
        return torch.autograd.functional.jacobian(loss, tuple(floats), vectorize=True)

    floats, labels = tensors(device)
    expected = jacobian(oracle, map(double, floats), LABELS)
    assert_near(jacobian(nc.linear_cross_entropy, floats, labels), expected)


def test_vmap_over_no_samples():
    (x, weight, _), labels = tensors()
    gradient = torch.func.grad_and_value(nc.linear_cross_entropy, 1)
    dweight, loss = torch.vmap(gradient, (0, None, 0))(x[:0], weight, labels[:0])
    assert (dweight.shape, loss.shape) == ((0, *weight.shape), (0,))


def test_a_weight_on_another_device_is_refused():
    (x, weight, _), labels = tensors()
    with pytest.raises(ValueError, match="weight is on meta"):
        nc.linear_cross_entropy(x, weight.to("meta"), labels)


@pytest.mark.no_gpu
@REDUCTIONS
def test_jax_exports_a_symbolic_batch(reduction):
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = ((batch, 5, 8), "f4"), (WEIGHT.shape, "f4"), ((batch, 5), "i4")
    ours = functools.partial(nc.linear_cross_entropy, reduction=reduction)
    with jax.default_device(jax.devices("cpu")[0]):
        program = reloaded(ours, *(jax.ShapeDtypeStruct(*each) for each in shapes), vjp_order=1)
        for rows in (1, 4):
            arrays, labels = (X[:rows], WEIGHT), LABELS[:rows]
            found = in_jax(lambda *given, labels=labels: program(*given, labels), *arrays)
            check(found, arrays, labels, reduction=reduction)


def test_jax_has_second_derivatives_where_a_gradient_is_zero(on_device):
    def mixed(transforms, function, x, weight):
        slope = transforms.grad(lambda x, weight: function(x, weight, LABELS))
        return transforms.grad(lambda weight: (slope(x, weight) * x).sum())(weight * 0)

    with jax.default_matmul_precision("highest"):
        found = mixed(jax, nc.linear_cross_entropy, X, WEIGHT)
    assert_near([found], [mixed(torch.func, oracle, double(X), double(WEIGHT))])


def test_narrow_labels_do_not_wrap_the_ignored_index():
    arrays, labels = (X, np.tile(WEIGHT, (9, 1))), LABELS.astype("u1")  # -100 becomes 156.
    check(run_torch(arrays, labels), arrays, labels)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weight": WEIGHT.T}, ValueError, "weight has shape"),
        ({"weight": WEIGHT[:0]}, ValueError, "at least one class"),
        ({"labels": LABELS.T}, ValueError, "labels has shape"),
        ({"labels": LABELS[:1]}, ValueError, "labels has shape"),
        ({"bias": BIAS[:1]}, ValueError, "bias has shape"),
        ({"labels": LABELS * 1.0}, TypeError, "labels has dtype"),
        ({"x": X.astype(int)}, TypeError, "x has dtype"),
        ({"labels": LABELS.tolist()}, TypeError, "labels is a list"),
        ({"weight": torch.tensor(WEIGHT)}, TypeError, "different frameworks"),
        ({"weight": Producer(WEIGHT)}, TypeError, "no products"),
        ({"reduction": "max"}, ValueError, "reduction"),
        ({"label_smoothing": 2.0}, ValueError, "label_smoothing"),
        ({"softcap": np.array(2.0)}, TypeError, "softcap"),
    ],
)
def test_bad_input_is_refused_before_any_work(monkeypatch, change, error, words):
    monkeypatch.delattr(chunks, "run")
    with pytest.raises(error, match=words):
        nc.linear_cross_entropy(**{"x": X, "weight": WEIGHT, "labels": LABELS} | change)


class Products(TorchDispatchMode):
    """Counts the products that our operator is asked for."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.normcupy.linear_cross_entropy_chunks.default:
            self.count += 1 + sum(arguments[5][:2])
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("trained", "reduction", "count"), [(2, "mean", 3), (1, "sum", 2), (2, "none", 4)]
)
def test_only_the_products_that_are_needed_are_made(trained, reduction, count):
    floats, labels = tensors()
    leaves = [each.requires_grad_() for each in floats[:trained]]
    ours = loss_of(nc.linear_cross_entropy, labels, reduction=reduction)
    with Products() as products:
        found = in_torch(lambda *given: ours(*given, *floats[trained:]), leaves)
    with Products() as without_gradients, torch.no_grad():
        ours(*floats)
    assert (products.count, without_gradients.count) == (count, 1)
    expected = in_torch(loss_of(oracle, reduction=reduction), map(double, floats))
    assert_near(found, expected[: 1 + trained])


def test_a_second_backward_pass_takes_its_own_cotangent():
    floats, labels = tensors()
    leaves = [each.requires_grad_() for each in floats]
    loss = loss_of(nc.linear_cross_entropy, labels)(*leaves)
    (loss * 5).backward(retain_graph=True)
    loss.backward(torch.tensor(cotangent_of(loss) - 5, dtype=loss.dtype))
    expected = in_torch(loss_of(oracle), map(double, floats))
    for leaf, theirs in zip(leaves, expected[1:], strict=True):
        torch.testing.assert_close(leaf.grad, theirs.float())


def test_the_weights_gradient_is_summed_in_float32(device):
    """In bfloat16, a sum of equal terms stops growing at 256 times the term."""
    (x, weight, _), _ = tensors(device, "bfloat16")
    arrays, labels = [x[0, 0].expand(8 * 400, 8), weight], torch.zeros(8 * 400).long()
    found = in_torch(loss_of(nc.linear_cross_entropy, labels.to(device)), arrays)
    check(found, arrays, labels, "bfloat16")


def test_a_loss_scaler_keeps_small_float16_gradients(device):
    """Each other class has a probability of 1e-8, which float16 holds only once it is scaled."""
    (x, weight, _), _ = tensors(device)
    bias, labels = torch.zeros(19, device=device), torch.zeros(4, 5).long()
    bias[0], weight = 18.5, (weight / 8).requires_grad_()
    with torch.autocast(device, torch.float16):
        loss = nc.linear_cross_entropy(x, weight, labels.to(device), bias)
    (loss * 2**24).backward()
    exact = double(weight).requires_grad_()
    (oracle(double(x), exact, labels, double(bias)) * 2**24).backward()
    assert_near([weight.grad[1:]], [exact.grad[1:]], "float16")


def test_autocast_multiplies_in_its_dtype(device):
    floats, labels = tensors(device)
    with torch.autocast(device, torch.bfloat16):
        found = in_torch(loss_of(nc.linear_cross_entropy, labels), floats)
    check(found, floats, dtype="bfloat16")
    assert torch.equal(found[2], found[2].bfloat16().float())


def test_torch_refuses_forward_mode_and_second_derivatives():
    (x, weight, _), labels = tensors()
    ours = functools.partial(nc.linear_cross_entropy, weight=weight, labels=labels)
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(ours, (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ours(torch.autograd.forward_ad.make_dual(x, x))
    (dx,) = torch.autograd.grad(ours(x.requires_grad_()), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dx.square().sum() + x.sum()).backward()


def test_jax_refuses_forward_mode_and_has_second_derivatives(on_device):
    ours = functools.partial(nc.linear_cross_entropy, weight=WEIGHT, labels=LABELS, **EVERYTHING)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(ours, (X,), (X,))
    with jax.default_matmul_precision("highest"):
        found = jax.jit(jax.grad(lambda x: (jax.grad(ours)(x) ** 2).sum()))(X)
    slope = torch.func.grad(lambda x: oracle(x, double(WEIGHT), LABELS, **EVERYTHING))
    assert_near([found], [torch.func.grad(lambda x: slope(x).square().sum())(double(X))])


@REDUCTIONS
def test_gradients_for_each_sample(reduction):
    def each_sample(transforms, function, x, weight, labels):
        gradients = transforms.grad(lambda *a: function(*a, reduction=reduction).sum(), (0, 1))
        return transforms.vmap(gradients, (0, None, 0))(x, weight, labels)

    x, labels = X.reshape(2, 10, 8), LABELS.reshape(2, 10)
    given = [torch.tensor(each) for each in (x, WEIGHT, labels)]
    expected = each_sample(torch.func, oracle, double(x), double(WEIGHT), given[2])
    assert_near(each_sample(torch.func, nc.linear_cross_entropy, *given), expected)
    with jax.default_matmul_precision("highest"):
        assert_near(each_sample(jax, nc.linear_cross_entropy, x, WEIGHT, labels), expected)


@REDUCTIONS
def test_torch_compile_takes_any_count_of_rows(device, reduction):
    (x, *floats), labels = tensors(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled = torch.compile(nc.linear_cross_entropy, backend=backend, fullgraph=True, dynamic=True)
    options = EVERYTHING | {"reduction": reduction}
    for rows, stance in ((4, "default"), (2, "fail_on_recompile")):
        arrays = [x[:rows].clone(), *floats]
        with torch.compiler.set_stance(stance):
            found = in_torch(loss_of(compiled, labels[:rows].clone(), **options), arrays)
        check(found, arrays, LABELS[:rows], **options)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_that_was_exported_without_gradients_trains(strict):
    class Head(torch.nn.Module):
        def forward(self, x, weight, labels, bias):
            return nc.linear_cross_entropy(x, weight, labels, bias, softcap=2.0)

    (x, weight, bias), labels = tensors()
    rows, file = {0: torch.export.Dim("rows")}, io.BytesIO()
    given, shapes = (x[:2].clone(), weight, labels[:2].clone(), bias), (rows, None, rows, None)
    torch.export.save(
        torch.export.export(Head(), given, dynamic_shapes=shapes, strict=strict), file
    )
    file.seek(0)
    found = in_torch(loss_of(torch.export.load(file).module(), labels), [x, weight, bias])
    check(found, [x, weight, bias], softcap=2.0)


@pytest.mark.no_gpu
@REDUCTIONS
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_rows_are_not_gathered(kind, reduction):
    mesh = mesh_of(kind)
    x, labels = np.concatenate([X, -X, X, X], 1), np.tile(LABELS, 4)
    specs = zip((x, WEIGHT, BIAS, labels), (P("data"), P(), P(), P("data")), strict=True)
    placed = [jax.device_put(each, NamedSharding(mesh, spec)) for each, spec in specs]

    @jax.jit
    def both_passes(x, weight, bias, labels):
        ours = loss_of(nc.linear_cross_entropy, labels, reduction=reduction)
        loss, pull_back = jax.vjp(ours, x, weight, bias)
        return loss, *pull_back(jnp.zeros_like(loss) + cotangent_of(loss))

    with jax.set_mesh(mesh):
        compiled = both_passes.lower(*placed).compile()
        check(compiled(*placed), (x, WEIGHT, BIAS), labels, reduction=reduction)
    assert "all-gather" not in compiled.as_text()


def test_jax_holds_one_chunk_of_logits(on_device):
    def scratch(rows):
        shapes = ((rows, 2), "f4"), ((4096, 2), "f4"), ((rows,), "i4")
        step = jax.jit(jax.grad(nc.linear_cross_entropy, (0, 1)))
        compiled = step.lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(1024) - scratch(64) < 8 * 4096 * 4


@pytest.mark.gpu
@REDUCTIONS
def test_memory_does_not_grow_with_the_rows(monkeypatch, reduction):
    needs_gigabytes(4)
    monkeypatch.undo()
    weight = torch.randn(50257, 64, device="cuda", dtype=torch.bfloat16) / 8

    def peak(rows):
        x, labels = weight[:rows].clone(), torch.arange(rows, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        in_torch(loss_of(nc.linear_cross_entropy, labels, reduction=reduction), [x, weight])
        return torch.cuda.max_memory_allocated() - before

    peak(4096)  # cuBLAS allocates its workspace.
    assert peak(32768) < 1.5 * 2048 * 50257 * 2


@pytest.mark.gpu
def test_float16_accumulation_may_be_allowed(float16_accumulation):
    floats, labels = tensors("cuda", "float16")
    found = in_torch(loss_of(nc.linear_cross_entropy, labels), floats)
    check(found, floats, dtype="bfloat16")  # Each step of a product's sum is now rounded.
