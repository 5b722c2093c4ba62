"""Forward mode and higher derivatives, against the same derivatives of the float64 oracle."""

import gzip
import io
import itertools
from functools import partial
from pathlib import Path

import oracle
import pytest
import torch
from cases import CASES
from torch import func
from torch.autograd import forward_ad, grad
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves, tree_map
from torch_calls import case, exported, traced
from torch_modes import (
    MODES,
    assert_alike,
    check,
    directions,
    doubles,
    dual,
    every,
    gradient_of,
    hessian,
    jacrev_of_jacrev,
    jvp,
    jvp_of_jvp,
    leaves,
    like,
    loss_of,
    third_order,
)

import normcupy as nc
import normcupy.torch as nct
from normcupy.compat import flaggems
from tests.stored.format1 import contents

FAMILIES = ["add_layer_norm", "group_norm", "geglu"]
EACH_FAMILY = pytest.mark.parametrize("name", FAMILIES)
ROWS, ROW = (3, 4), (4,)
CALLS = [
    *((name, *call) for name, call in CASES.items()),
    ("rms_norm", {"x": (2, 3, 4), "gate": (2, 3, 4)}, {"gate_position": "before", "axis": (0, 2)}),
    ("rms_norm", {"x": ROW, "weight": ROW, "bias": ROW}, {"rounding": "stepwise", "eps": 0.5}),
    ("layer_norm", {"x": (2, 3, 4), "weight": (2, 1, 4), "bias": (2, 3, 4)}, {"eps": 0.0}),
    ("add_rms_norm", {"x": ROWS, "residual": ROWS, "gate": ROWS}, {"gate_position": "before"}),
    ("group_norm", {"x": (2, 6)}, {"num_groups": 2, "activation": "gelu"}),
    ("group_norm", {"x": (2, 4, 3), "bias": (1, 4)}, {"num_groups": 4, "activation": "gelu_tanh"}),
    (
        "group_norm",
        {"x": (2, 3, 4), "weight": (2, 4), "bias": ROW, "pre_bias": ROW},
        {"num_groups": 2, "channel_axis": -1, "activation": "relu", "eps": 0.5},
    ),
    ("swiglu", {"x": ROWS}, {"packing": "up_gate", "alpha": 1.7, "up_offset": 1.0, "limit": 0.3}),
    ("swiglu", {"x": (), "up": ()}, {}),
    ("geglu", {"x": ROWS}, {"approximate": "none"}),
    ("reglu", {"x": ROWS, "up": ROWS}, {}),
]


def call_of(name, shapes, options, device, dtype=torch.float64):
    def ours(*tensors):
        result = getattr(nc, name)(**dict(zip(shapes, tensors, strict=True)), **options)
        return result[0] + result[1] if "residual" in shapes else result

    def expected(*tensors):
        return oracle.one_result(name, dict(zip(shapes, tensors, strict=True)), options)

    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in shapes.values()]
    return ours, expected, [tensor.to(device, dtype) for tensor in tensors]


@EACH_FAMILY
@pytest.mark.parametrize("mode", MODES)
def test_each_mode(device, name, mode):
    check(MODES[mode], *case(name, device, torch.float64))


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_each_option(device, call):
    for mode in ("jvp(jvp)", "third order", "dual cotangent", "vmap(jacrev(jacrev))"):
        check(MODES[mode], *call_of(*call, device), what=mode)


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_gradcheck_and_gradgradcheck(device, call):
    ours, _, tensors = call_of(*call, device)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        ours, leaves(tensors), check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(ours, leaves(tensors), check_fwd_over_rev=True, **options)


@EACH_FAMILY
@pytest.mark.parametrize("trace", [exported, traced])
def test_each_mode_of_a_traced_program(device, name, trace):
    ours, expected, tensors = case(name, device, torch.float64)
    program = trace(ours, [tensor.detach() for tensor in tensors])
    for label, mode in MODES.items():
        check(mode, program, expected, tensors, what=label)


@EACH_FAMILY
def test_each_mode_of_a_traced_training_step(device, name):
    def step(f, *tensors):
        return torch.cat([each.flatten() for each in gradient_of(f)(tensors)]) / 8

    ours, expected, tensors = case(name, device, torch.float64)
    program = traced(partial(step, ours), [tensor.detach() for tensor in tensors])
    assert "_backward.default" in program.code
    for label in ("jvp(jvp)", "dual", "hessian", "jacrev(jacrev)", "third order"):
        check(MODES[label], program, partial(step, expected), tensors, what=label)


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_format_1s_programs(device, name):
    file = Path(contents.__file__).with_name(f"{name}.pt2.gz")
    loaded = torch.export.load(io.BytesIO(gzip.decompress(file.read_bytes())))
    program, (example,) = move_to_device_pass(loaded, device).module(), loaded.example_inputs[0]
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.target = torch.ops.aten.alias.default  # the training step detached its inputs
    program.recompile()
    given = tree_map(lambda t: (like(t, t.numel()) + 1 / 32).to(device), example)
    inputs = given if name == "forward" else given[0]
    calls = {
        label: call
        for label, call in contents.DIFFERENTIABLE.items()
        if label in inputs and not call.dtypes
    }
    for label in calls:  # the operators take any dtype, and float64 gives a tighter bound
        inputs[label] = tree_map(torch.Tensor.double, inputs[label])
    keys = [(label, key) for label in calls for key in inputs[label]]

    def ours(*tensors):
        changed = {label: dict(arrays) for label, arrays in inputs.items()}
        for (label, key), tensor in zip(keys, tensors, strict=True):
            changed[label][key] = tensor
        found = program(changed) if name == "forward" else program((changed, given[1]))[1]
        if name == "backward":
            return torch.cat([found[label][key].flatten() for label, key in keys])
        return torch.cat([each.flatten() for label in calls for each in found[label]])

    def results(call, arrays):
        if call.mapped:
            axes = {key: 0 if call.shapes[key][0] is contents.N else None for key in arrays}
            return func.vmap(partial(results, call._replace(mapped=False)), (axes,))(arrays)
        totals = [arrays["x"] + arrays["residual"]] if "residual" in arrays else []
        others = {key: each for key, each in arrays.items() if key != "residual"}
        others["x"] = totals[0] if totals else arrays["x"]
        return [oracle.evaluate(call.function, others, call.options)[0], *totals]

    def expected(*tensors):
        found, tensors = [], iter(tensors)
        for label, call in calls.items():
            values, vjp = func.vjp(
                partial(results, call), {k: next(tensors) for k in inputs[label]}
            )
            found += values if name == "forward" else vjp(doubles(given[1][label]))[0].values()
        return torch.cat([each.flatten() for each in found])

    def second_order(f, tensors):
        y = f(*(tensors := leaves(tensors)))
        first = grad(y, tensors, like(y), create_graph=True, materialize_grads=True)
        pairs = zip(first, directions(tensors), strict=True)
        return first, grad(sum((a * b).sum() for a, b in pairs), tensors, materialize_grads=True)

    for mode in (jvp, dual, second_order):
        check(mode, ours, expected, [inputs[label][key] for label, key in keys], what=str(mode))


@pytest.mark.parametrize("name", ["add_layer_norm", "group_norm", "swiglu"])
def test_any_subset_of_the_arguments(device, name):
    def penalty(f, tensors, chosen):
        tensors = [t.detach().requires_grad_(i in chosen) for i, t in enumerate(tensors)]
        trained = [tensors[i] for i in chosen]
        gradients = grad(loss_of(f)(*tensors), trained, create_graph=True)
        return grad(sum(each.square().sum() for each in gradients), trained)

    ours, expected, tensors = case(name, device, torch.float64)
    for count in (1, 2):
        for chosen in itertools.combinations(every(tensors), count):
            for mode in (dual, penalty):
                check(partial(mode, chosen=chosen), ours, expected, tensors, what=str(chosen))


def test_one_tensor_as_several_arguments(device):
    ours, expected, (x, _, weight, *_) = case("add_layer_norm", device, torch.float64)
    for mode in (third_order, jacrev_of_jacrev, jvp_of_jvp):
        shared = [lambda x, w, f=f: f(x, x, w, w, x) for f in (ours, expected)]
        check(mode, *shared, [x, weight])


def linear_hvp(f, tensors):
    """The cotangent is constant, so nothing but the op rounds."""
    y = f(*(tensors := leaves(tensors)))
    return grad(grad(y, tensors[0], like(y), create_graph=True), tensors, like(tensors[0], 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("mixed", [False, True])
def test_narrow_and_mixed_dtypes_under_autocast(device, dtype, mixed):
    for name in ("rms_norm", "group_norm", "swiglu"):
        ours, expected, (x, *others) = case(name, device, dtype)
        tensors = [x, *(each.float() if mixed else each for each in others)]
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            for mode in (jvp, dual, linear_hvp):
                check(mode, ours, expected, tensors, what=name)
            assert {each.dtype for each in jvp(ours, tensors)} == {dtype}


def test_rounding_changes_values_and_not_tangents(device):
    x, residual = torch.full((2, 2, 8), 256.0, device=device).unbind()
    x, residual = x.bfloat16(), residual + like(residual)
    x[1, 0] = torch.inf
    tangent = like(residual, 1) / 7

    def norm(x):
        return nc.add_rms_norm(x, (x.detach() * 0.5).bfloat16(), dtype=torch.float32)

    (y, total), (dy, _) = func.jvp(norm, (residual,), (tangent,))
    assert torch.equal(total, norm(residual)[1])
    expected = func.jvp(
        lambda total: oracle.row_norm(total, centered=False, eps=1e-6)[0],
        *(tuple(doubles([each])) for each in (total, tangent)),
    )
    assert_alike((y, dy * 256), (expected[0], expected[1] * 256))
    assert jvp(lambda x: nc.add_rms_norm(x, x)[1], [x])[0][1, 0] == torch.inf


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_extreme_scales(device, scale):
    """With no eps a norm ignores x's scale, so these are the derivatives at scale 1."""
    ours, expected, tensors = call_of("layer_norm", {"x": (3, 8)}, {"eps": 0.0}, device)
    for mode in (jvp_of_jvp, third_order):
        check(mode, lambda x: ours(x * scale), expected, [tensors[0].float()], steps=3)


@pytest.mark.parametrize("call", CALLS[-4:], ids=str)
def test_saturated_activations_have_finite_derivatives(device, call):
    ours, _, tensors = call_of(*call, device, torch.float32)
    for size in (-1e4, -100.0, 0.0, 100.0, 1e4):
        given = [torch.full_like(tensors[0], size), *tensors[1:]]
        found = third_order(lambda *t: ours(*t) / 1e8, given), jvp_of_jvp(ours, given)
        assert all(each.isfinite().all() for each in tree_leaves(found))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30])
def test_a_row_that_is_not_finite_is_nan_and_alone(device, bad):
    x = like(torch.empty(3, 8, device=device))
    x[1, 2] = bad
    for norm in (nc.rms_norm, partial(nc.group_norm, num_groups=1, activation="relu")):
        for each in (jvp(norm, [x])[0], *linear_hvp(norm, [x])):
            assert each[1].isnan().all()
            assert each[::2].isfinite().all()


def test_layouts_and_empty_inputs(device):
    image = like(torch.empty(2, 4, 3, 3, device=device)).to(memory_format=torch.channels_last)
    for norm in (partial(nc.group_norm, num_groups=2), nc.layer_norm, nc.rms_norm):
        assert dual(norm, [image])[0][0].stride() == norm(image).stride()
        for each in (*jvp(norm, [image[:0]]), *linear_hvp(norm, [image[:0]])):
            assert each.shape == (0, 4, 3, 3)


@EACH_FAMILY
def test_first_order_reverse_mode_stays_on_the_kernels(device, name, monkeypatch):
    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append(operator)
            return operator(*args, **(kwargs or {}))

    def in_a_dual_level(f):
        with forward_ad.dual_level():
            return gradient_of(f)(tensors), f(*tensors)

    ours, _, tensors = case(name, device)
    ways = {
        lambda f: f(*tensors).sum().backward(): 2,
        lambda f: grad(f(*tensors).sum(), tensors, create_graph=True): 2,
        lambda f: gradient_of(f)(tensors): 2,
        lambda f: func.vjp(f, *tensors)[1](f(*tensors)): 3,
        lambda f: func.jacrev(f)(*tensors): 2,
        lambda f: func.vmap(gradient_of(f))([t[None] for t in tensors]): 2,
        in_a_dual_level: 3,
    }
    for f, (way, count) in itertools.product((ours, exported(ours, tensors)), ways.items()):
        calls = []
        with Record():
            way(f)
        names = [each._opname for each in calls if each.namespace == "normcupy"]
        assert len(names) == count
        assert sum(each.endswith("_backward") for each in names) == 1
        assert not {"rsqrt", "sigmoid"} & {each._opname for each in calls}
    # With no mode to watch, eager calls bypass the operators.
    monkeypatch.setattr("normcupy._frameworks.torch.decomposed.call", None)
    for way in ways:
        way(ours)


def test_quantised_results_and_out_take_no_tangent(device):
    x = like(torch.empty(2, 8, device=device))

    def quantized(x):
        return nc.swiglu(x, quantize=nc.FP8())[0].float()

    def into(x):
        return nc.rms_norm(x, out=torch.empty_like(x))

    for mode in (jvp, dual, hessian):
        for f in (quantized, exported(quantized, [x])):
            with pytest.raises(TypeError, match="quantize= has no gradient"):
                mode(f, [x])
        with pytest.raises(ValueError, match="out="):
            mode(into, [x])
    for f in (quantized, into):  # a tangent that does not reach the op is no reason to refuse
        assert torch.equal(jvp(lambda x, f=f: x.sum() * 0 + f(x.detach()), [x])[0], f(x))


def test_flaggems(device):
    x, dy = directions([torch.empty(3, 8, dtype=torch.float64, device=device)] * 2)
    weight = like(x[0])
    _, rstd = flaggems.rms_norm_forward(x, 8, weight)
    assert_alike(jvp(lambda x: flaggems.rms_norm_forward(x, 8, weight), [x])[0][1], rstd)
    _, *statistics = flaggems.group_norm(x, weight, None, 3, 8, 1, 2, eps=0.5)

    def group_backward(x):
        return flaggems.group_norm_backward(dy, x, *statistics, weight, 3, 8, 1, 2, [1, 0, 0])[0]

    for f, given in (
        (lambda x: flaggems.rms_norm_backward(dy, x, rstd, 8, weight)[0], x),
        (lambda rstd: flaggems.rms_norm_backward(dy, x, rstd, 8, weight)[0], rstd),
        (group_backward, x),
    ):
        assert torch.equal(f(*leaves([given])), f(given))
        for mode in (jvp, dual, hessian, jacrev_of_jacrev, third_order, MODES["jvp(vmap)"]):
            with pytest.raises(NotImplementedError, match="statistics"):
                mode(f, [given])

    def pulled_back(dy):
        return func.vjp(lambda x: oracle.row_norm(x, centered=False, eps=1e-5)[0], x.cpu())[1](dy)[
            0
        ]

    for mode in (jvp, third_order):  # dy has no bearing on the statistics
        check(
            mode, lambda dy: flaggems.rms_norm_backward(dy, x, rstd, 8, None)[0], pulled_back, [dy]
        )

    def expected(dy, x):
        return func.vjp(lambda x: oracle.gated(x, activation="silu")[0], x)[1](dy)[0]

    for mode in (jvp, third_order):
        check(mode, flaggems.dswiglu, expected, [dy[:, :4], x])


@pytest.mark.parametrize("trace", [traced, exported])
def test_a_traced_backward_function_refuses_a_derivative_through_its_statistics(device, trace):
    def backward(x, rstd):
        return flaggems.rms_norm_backward(dy, x, rstd, 8, None)[0]

    dy, x = directions([torch.empty(3, 8, dtype=torch.float64, device=device)] * 2)
    rstd = x[:, 0].abs()
    program = trace(backward, [x, rstd])
    assert torch.equal(program(x, rstd), backward(x, rstd))
    for mode in (jvp, dual, third_order):
        for f, given in ((partial(program, x), rstd), (lambda x: program(x, rstd), x)):
            with pytest.raises(NotImplementedError, match="given its statistics"):
                mode(f, [given])


STATISTICS = {
    "rms_norm": lambda x: flaggems.rms_norm_forward(x, (3, 2), None, 0.5)[1:],
    "layer_norm": lambda x: flaggems.layer_norm(x, (3, 2), eps=0.5)[1:],
    "group_norm": lambda x: flaggems.group_norm(x, None, None, 2, 3, 2, 1, eps=0.5)[1:],
}


@pytest.mark.parametrize("name", STATISTICS)
def test_flaggems_statistics_have_derivatives(device, name):
    def ours(x):
        return sum(each.flatten() for each in STATISTICS[name](x))

    def expected(x):
        mean = x.mean((1, 2)) * (name != "rms_norm")
        return mean + ((x - mean[:, None, None]).square().mean((1, 2)) + 0.5).rsqrt()

    def gradient(f, tensors):
        return grad(f(*(tensors := leaves(tensors))).sin().sum(), tensors)

    x = like(torch.empty(2, 2, 3, dtype=torch.float64, device=device)).mT
    for f in (ours, exported(ours, [x]), traced(ours, [x])):
        for mode in (gradient, dual, hessian, third_order):
            check(mode, f, expected, [x])
    for backend, mode in (("aot_eager", gradient), ("eager", dual)):
        torch.compiler.reset()
        check(mode, torch.compile(ours, backend=backend, fullgraph=mode is gradient), expected, [x])


def test_modules(device):
    for name, arguments in (("RMSNorm", (8, 0.1)), ("LayerNorm", (8,)), ("GroupNorm", (2, 8))):
        ours = getattr(nct, name)(*arguments, device=device, dtype=torch.float64)
        options = {"eps": ours.eps} | ({"num_groups": 2} if name == "GroupNorm" else {})
        function = name.lower().replace("norm", "_norm")

        def expected(x, function=function, options=options):
            return oracle.one_result(function, {"x": x}, options)

        for mode in (hessian, third_order):
            check(mode, ours, expected, [like(ours.weight.expand(3, 8))])


def test_compiled_functions_are_right_or_raise(device):
    ours, expected, tensors = call_of("layer_norm", {"x": (3, 8)}, {}, device)
    block, right = (lambda x, f=f: x + f(x) for f in (ours, expected))
    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager")
    check(dual, compiled, right, tensors)
    torch.compiler.reset()  # after a dual tensor, torch 2.16 no longer compiles the function
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        third_order(compiled, tensors)

    def by_dual_tensor(f, x, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, v))).tangent

    given = (*tensors, *directions(tensors))
    for backend, transform in itertools.product(
        ("eager", "aot_eager"),
        (
            by_dual_tensor,
            lambda f, x, v: func.jvp(f, (x,), (v,)),
            lambda f, x, v: func.jvp(func.grad(loss_of(f)), (x,), (v,)),
            lambda f, x, v: func.grad(lambda x: (func.grad(loss_of(f))(x) * v).sum())(x),
        ),
    ):
        torch.compiler.reset()
        compiled = torch.compile(transform, backend=backend, fullgraph=True)
        assert_alike(compiled(block, *given), transform(right, *doubles(given)), what=backend)


def test_inductors_code_refuses_dual_tensors(device):
    x = like(torch.empty(3, 8, device=device))
    torch.compiler.reset()
    compiled = torch.compile(nc.layer_norm)
    compiled(x)
    with pytest.raises(NotImplementedError, match="Inductor"):
        dual(compiled, [x])
