import copy
import io
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import oracle
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_calls import (
    EACH_OP,
    assert_same,
    assert_trains_alike,
    case,
    check_a_write_through_out,
    check_repeat_calls,
)

import normcupy as nc
import normcupy.torch as nct
from normcupy._frameworks import lazy_torch


@EACH_OP
def test_autograd(device, name):
    assert_trains_alike(*case(name, device))


@EACH_OP
def test_gradcheck(device, name):
    ours, _, tensors = case(name, device, torch.float64)
    assert torch.autograd.gradcheck(ours, tensors)


@EACH_OP
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, name, reentrant):
    ours, expected, tensors = case(name, device)
    checkpoint(ours, *tensors, use_reentrant=reentrant).sin().sum().backward()
    for tensor, gradient in zip(
        tensors, torch.autograd.grad(expected(*tensors).sin().sum(), tensors), strict=True
    ):
        assert_same(tensor.grad, gradient)


@EACH_OP
def test_inference_mode(device, name):
    with torch.inference_mode():
        ours, expected, tensors = case(name, device)
        assert_same(ours(*tensors), expected(*tensors))


@EACH_OP
@pytest.mark.parametrize("mapped", ["all", "x", "last"])
def test_vmap_of_grad_gives_each_element_its_own_gradients(device, name, mapped):
    ours, expected, tensors = case(name, device, batch=(2,))
    chosen = {"all": range(len(tensors)), "x": [0], "last": [len(tensors) - 1]}[mapped]
    dims = tuple(0 if i in chosen else None for i in range(len(tensors)))
    tensors = [(t if dim == 0 else t[0]).detach() for t, dim in zip(tensors, dims, strict=True)]

    def per_element(function):
        both = torch.func.grad_and_value(
            lambda *t: function(*t).sin().sum(), tuple(range(len(dims)))
        )
        return torch.func.vmap(both, dims)(*tensors)[0]

    for pair in zip(per_element(ours), per_element(expected), strict=True):
        assert_same(*pair)


@EACH_OP
def test_backward_through_vmap(device, name):
    ours, expected, tensors = case(name, device, batch=(2,))
    assert_trains_alike(torch.func.vmap(ours), torch.func.vmap(expected), tensors)


@EACH_OP
def test_compile_with_no_graph_break(device, name):
    ours, expected, tensors = case(name, device)
    torch.compiler.reset()
    assert_trains_alike(torch.compile(ours, fullgraph=True, backend="aot_eager"), expected, tensors)


def test_inductor_with_dynamic_shapes_compiles_once(device):
    def block(ops, x, weight):
        image = ops.group_norm(x, 4, weight).permute(0, 2, 3, 1)
        return ops.swiglu(ops.rms_norm(image, weight, eps=1e-4))

    class Reference:
        group_norm = staticmethod(functional.group_norm)
        rms_norm = staticmethod(lambda x, weight, eps: functional.rms_norm(x, (8,), weight, eps))
        swiglu = staticmethod(lambda x: functional.silu(x[..., :4]) * x[..., 4:])

    torch.manual_seed(0)
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: block(nc, *tensors), fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for samples, side in ((2, 5), (3, 7)):
            x = torch.randn(samples, 8, side, side + 1, device=device).to(
                memory_format=torch.channels_last
            )
            tensors = [x.requires_grad_(), torch.randn(8, device=device, requires_grad=True)]
            assert_trains_alike(
                compiled, lambda *t: block(Reference, *(a.double() for a in t)), tensors
            )


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_an_eager_results_backward_pass_inside_a_compiled_function(device, compiled_autograd):
    ours, expected, tensors = case("rms_norm", device)
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        pull_back = torch.compile(lambda y: y.sin().sum().backward(), backend="aot_eager")
        for _ in range(2):
            pull_back(ours(*tensors))
    gradients = torch.autograd.grad(2 * expected(*tensors).sin().sum(), tensors)
    for tensor, gradient in zip(tensors, gradients, strict=True):
        assert_same(tensor.grad, gradient)


def test_a_later_import_does_not_recompile(device, monkeypatch):
    monkeypatch.delitem(vars(lazy_torch), "is_dynamo_compiling", raising=False)  # as at first
    torch.compiler.reset()
    compiled = torch.compile(nc.rms_norm, fullgraph=True, backend="aot_eager")
    x = torch.ones(2, 8, device=device)
    compiled(x)
    monkeypatch.setitem(sys.modules, "imported_later", io)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(compiled(x), x)


def test_compile_in_place_and_fp8(device):
    def serve(x, residual, weight):
        nc.add_rms_norm(x, residual, weight, out=x, residual_out=residual)
        return nc.swiglu(x, quantize=nc.FP8(block=4))

    eager = [torch.randn(shape, device=device) for shape in ((3, 16), (3, 16), (16,))]
    traced = [tensor.clone() for tensor in eager]
    values, scale = torch.compile(serve, fullgraph=True, backend="aot_eager")(*traced)
    expected_values, expected_scale = serve(*eager)
    assert scale.stride() == expected_scale.stride() == (1, 3)
    assert all(
        map(
            torch.equal,
            (*traced, scale, values.float()),
            (*eager, expected_scale, expected_values.float()),
        )
    )


@EACH_OP
@pytest.mark.parametrize("strict", [False, True])
def test_export_save_load_and_train(device, name, strict):
    ours, expected, tensors = case(name, device)
    module = type("Model", (nn.Module,), {"forward": lambda self, tensors: ours(*tensors)})()
    saved = io.BytesIO()
    examples = ([tensor.detach() for tensor in tensors],)
    torch.export.save(torch.export.export(module, examples, strict=strict), saved)
    loaded = torch.export.load(io.BytesIO(saved.getvalue())).module()
    assert_trains_alike(lambda *tensors: loaded(list(tensors)), expected, tensors)


@EACH_OP
def test_opcheck(device, name):
    calls = []

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.extend([(operator, args)] * (operator.namespace == "normcupy"))
            return operator(*args, **(kwargs or {}))

    ours, _, tensors = case(name, device)
    with Record():
        ours(*tensors).sum().backward()
    assert len(calls) == 2
    for trains, (operator, args) in zip((True, False), calls, strict=True):
        fresh = [
            a.detach().clone().requires_grad_(trains) if torch.is_tensor(a) else a for a in args
        ]
        torch.library.opcheck(operator, fresh)


def test_stored_programs_keep_their_meaning():
    """These are the arguments that exported programs hold."""
    x = torch.tensor([[3.0, 4.0]])
    y, *_ = torch.ops.normcupy.row_norm(
        x, None, x[0], None, None, None, '{"eps":0.0,"weight_offset":1.0,"wanted":["mean","rstd"]}'
    )
    assert_same(y, x / 12.5**0.5 * (1 + x))
    y, *_ = torch.ops.normcupy.group_norm(
        x, None, None, None, '{"eps":0.0,"activation":"relu","wanted":[]}'
    )
    assert_same(y, torch.tensor([[0.0, 1.0]]))
    (y,) = torch.ops.normcupy.gated(
        x, None, None, '{"activation":"relu","packing":"up_gate","wanted":[]}'
    )
    assert y.item() == 12


def test_outputs_and_fp8_are_refused_under_differentiation(device):
    x, weight = torch.ones(2, 8, device=device), torch.ones(8, device=device, requires_grad=True)
    with torch.no_grad():
        nc.rms_norm(x, weight, out=x)  # so that the refusals below meet a cached plan
    with pytest.raises(ValueError, match="out="):
        nc.rms_norm(x, weight, out=x)
    with pytest.raises(ValueError, match="out="):
        nc.rms_norm(x, out=x.clone().requires_grad_())
    with pytest.raises(TypeError, match="quantize"):
        nc.rms_norm(x, weight, quantize=nc.FP8())


def test_autograd_notices_a_write_through_out(device):
    check_a_write_through_out(device)


def test_a_repeat_call_notices_every_change(device):
    check_repeat_calls(device)


def test_a_repeat_call_is_still_seen_by_tracers_and_transforms(device):
    def norm(x):
        return nc.layer_norm(x, eps=1e-3)

    def pull_back(dy):
        return torch.autograd.grad(y, leaf, dy, retain_graph=True)[0]

    x, other = torch.randn(2, 3, 8, device=device)
    y = norm(leaf := x.clone().requires_grad_())
    expected, expected_gradient = norm(other), pull_back(other)
    assert torch.equal(make_fx(norm)(x)(other), expected)
    assert torch.equal(make_fx(norm, pre_dispatch=True)(x)(other), expected)
    if hasattr(torch.jit, "trace"):  # which torch 2.16 lacks
        assert torch.equal(torch.jit.trace(norm, x)(other), expected)
    assert torch.equal(make_fx(pull_back)(x)(other), expected_gradient)
    assert torch.equal(torch.func.vmap(pull_back)(other[None])[0], expected_gradient)
    assert torch.equal(torch.func.grad(lambda x: (x * norm(leaf)).sum())(x), y)
    with forward_ad.dual_level():  # a norm's Jacobian is symmetric
        tangent = forward_ad.unpack_dual(norm(forward_ad.make_dual(x, other))).tangent
    assert_same(tangent, expected_gradient)


def test_a_repeat_backward_pass_notices_every_change(device):
    x, residual, dy, dtotal = torch.randn(4, 8, 8, device=device)
    leaves = [x.clone().requires_grad_(), residual.clone().requires_grad_()]
    transposing = torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.T.detach().contiguous(), lambda t: t.T
    )
    cotangents = [(dy, None), (dy, dtotal), (None, dtotal), (dy, dy), (dy.T, dy[0].expand(8, 8))]
    for hooks, pair in itertools.product((nullcontext(), transposing), cotangents * 2):
        with hooks:
            ours = nc.add_rms_norm(*leaves, eps=1e-3)
        total = sum(leaf.double().cpu() for leaf in leaves)
        expected = oracle.row_norm(total, centered=False, eps=1e-3)[0], total
        found = []
        for results in (ours, expected):
            used = [(r, c.to(r)) for r, c in zip(results, pair, strict=True) if c is not None]
            found.append(torch.autograd.grad([r for r, _ in used], leaves, [c for _, c in used]))
        for gradients in zip(*found, strict=True):
            assert_same(*gradients)


def test_repeat_backward_passes_for_other_inputs_and_with_a_graph(device):
    ours, expected, tensors = case("add_layer_norm", device)
    subsets = [[0], [2], [1, 3], [4], range(5)]
    for trained in [*subsets, *subsets]:
        leaves = [t.detach().requires_grad_(i in trained) for i, t in enumerate(tensors)]
        losses = [function(*leaves).sin().sum() for function in (ours, expected)]
        for i in trained:
            assert_same(*[torch.autograd.grad(y, leaves[i], retain_graph=True)[0] for y in losses])
        leaf = leaves[trained[0]]
        gradients = [torch.autograd.grad(y, leaf, create_graph=True)[0] for y in losses]
        assert_same(*[torch.autograd.grad(each.square().sum(), leaf)[0] for each in gradients])


@contextmanager
def setting(set_to, value, usual):
    set_to(value)
    try:
        yield
    finally:
        set_to(usual)


@contextmanager
def gradients_enabled_in_inference_mode():
    with torch.inference_mode(), torch.enable_grad():
        yield


def test_a_repeat_call_follows_every_mode(device):
    ours, expected, tensors = case("layer_norm", device)
    y = expected(*tensors)
    gradients = torch.autograd.grad(y.sin().sum(), tensors)
    modes = [
        nullcontext,
        torch.no_grad,
        torch.inference_mode,
        gradients_enabled_in_inference_mode,
        lambda: torch.autocast(device, torch.bfloat16),
        lambda: torch.device("meta"),
        torch.overrides.BaseTorchFunctionMode,
        lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: setting(torch.use_deterministic_algorithms, True, False),
    ]
    for mode in modes * 2:
        with mode():
            found, torchs = ours(*tensors), tensors[0].sin()
            assert (found.dtype, found.device) == (torchs.dtype, torchs.device)
            assert found.requires_grad == torchs.requires_grad
            assert found.is_inference() == torchs.is_inference()
            ours_gradients = found.requires_grad and torch.autograd.grad(found.sin().sum(), tensors)
        assert_same(found, y)
        for pair in zip(ours_gradients, gradients, strict=True) if ours_gradients else ():
            assert_same(*pair)


def test_threads_that_share_a_launcher(device):
    xs = torch.randn(8, 3, 16, device=device)
    expected, interval = [nc.rms_norm(x) for x in xs], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda x: [nc.rms_norm(x) for _ in range(100)], xs))
    finally:
        sys.setswitchinterval(interval)
    assert all((torch.stack(ys) == y).all() for ys, y in zip(found, expected, strict=True))


def test_a_subclass_and_a_pullback_that_outlives_its_transform(device):
    ours, expected, tensors = case("layer_norm", device)
    subclass = type("Subclass", (torch.Tensor,), {})
    assert_same(ours(tensors[0].as_subclass(subclass), *tensors[1:]), expected(*tensors))
    (y, pullback), (_, expected_pullback) = (torch.func.vjp(f, *tensors) for f in (ours, expected))
    with torch.no_grad():
        for pair in zip(pullback(y.cos()), expected_pullback(y.cos().double().cpu()), strict=True):
            assert_same(*pair)


def test_a_lazily_negated_tensor(device):
    z = torch.randn(3, 8, dtype=torch.complex64, device=device)
    assert torch.equal(nc.rms_norm(z.imag), -nc.rms_norm(z.conj().imag))


@EACH_OP
def test_a_cotangent_of_zeros_that_has_no_memory(device, name):
    ours, _, tensors = case(name, device)
    assert_trains_alike(*case(name, device))  # so that a cached plan is met too
    assert not any(g.any() for g in torch.autograd.grad(ours(*tensors).sgn().sum(), tensors))


def test_overlapping_outputs_are_refused_when_compiling(device):
    def into(buffer, start):
        x = torch.ones(3, 8, device=device)
        nc.add_rms_norm(x, x + 1, eps=0, out=buffer[:3], residual_out=buffer[start : start + 3])

    torch.compiler.reset()
    compiled, buffer = torch.compile(into, backend="aot_eager"), torch.zeros(6, 8, device=device)
    compiled(buffer, 3)
    with pytest.raises(Exception, match="residual_out overlaps out"):
        compiled(buffer, 1)
    assert buffer[:, 0].tolist() == pytest.approx([1, 1, 1, 3, 3, 3])


def test_bad_tensors(device):
    x = torch.ones(2, 8, device=device)
    with pytest.raises(TypeError, match="weight is a sparse"):
        nc.rms_norm(x, x.to_sparse())
    with pytest.raises(TypeError, match="x is a sparse or nested"):
        nc.rms_norm(torch.nested.nested_tensor([x, x[:1]]))
    with pytest.raises(TypeError, match="int64"):
        nc.rms_norm(x.long())
    with pytest.raises(ValueError, match="weight is on meta"):
        nc.rms_norm(x, torch.ones(8, device="meta"))
    with pytest.raises(ValueError, match="overlaps itself"):
        nc.rms_norm(x, out=x[:1].clone().expand(2, 8))


def test_empty_input(device):
    x, weight = (torch.ones(shape, device=device, requires_grad=True) for shape in ((0, 8), (8,)))
    nc.rms_norm(x, weight).sum().backward()
    assert x.grad.shape == (0, 8)
    assert weight.grad.tolist() == [0] * 8


MODULES = [("RMSNorm", ((4, 6),)), ("LayerNorm", (6, 1e-3, True, False)), ("GroupNorm", (2, 4))]


@pytest.mark.parametrize(("name", "arguments"), MODULES)
def test_modules_stand_in_for_torchs(device, name, arguments):
    theirs = getattr(nn, name)(*arguments, device=device)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours = getattr(nct, name)(*arguments, device="meta")
    assert ours(torch.empty(3, 4, 6, device="meta")).shape == (3, 4, 6)
    ours.to_empty(device=device).load_state_dict(theirs.state_dict())
    assert type(ours).__module__ == "normcupy.torch"
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))

    x = torch.randn(3, 4, 6, device=device) * 1e-3
    assert_same(ours(x), theirs(x))
    with torch.autocast(device, torch.bfloat16):
        assert ours(x.bfloat16()).dtype == theirs(x.bfloat16()).dtype
        assert nc.layer_norm(x.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"shape|divide"):
        ours(x[:, :3, :5])


def test_gated_modules(device):
    x = torch.randn(3, 8, device=device)
    gate, up = x.double().chunk(2, -1)
    assert_same(nct.GeGLU("none")(x), functional.gelu(gate) * up)
    assert_same(nct.SwiGLU("up_gate")(x), functional.silu(up) * gate)
