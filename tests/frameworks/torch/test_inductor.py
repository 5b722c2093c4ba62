"""Inductor's generated code calls our launchers directly."""

import time
import uuid

import pytest
import torch
from cases import CASES
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch_calls import assert_same, assert_trains_alike, case, run_python

import normcupy as nc
from normcupy._frameworks.torch import call_site, inductor
from normcupy._ops import ROW_NORM


@pytest.fixture(autouse=True)
def compiled_afresh():
    """Inductor's caches cannot tell that our lowering has changed."""
    torch.compiler.reset()
    with (
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def rms(x, weight=None):
    weight = None if weight is None else weight.double()
    return functional.rms_norm(x.double(), x.shape[-1:], weight, 1e-6)


def lines_of_code(call):
    _, modules = run_and_get_code(call)
    lines = [line.strip() for module in modules for line in module.splitlines()]
    return [line for line in lines if not line.startswith("#")]


@pytest.mark.parametrize("name", CASES)
def test_both_passes_skip_the_dispatcher(device, name):
    ours, expected, tensors = case(name, device)
    compiled = torch.compile(ours, fullgraph=True)
    lines = lines_of_code(lambda: assert_trains_alike(compiled, expected, tensors))
    assert sum(" = call_site(" in line for line in lines) == 2
    assert not any("torch.ops.normcupy" in line for line in lines)
    assert_trains_alike(compiled, expected, tensors)


def test_a_formula_with_changing_sizes_and_strides(device):
    fused = nc.fuse(lambda x, r, w: (nc.rms_norm(x + r, w), x + r))
    compiled = torch.compile(lambda *given: torch.cat(fused(*given)), fullgraph=True, dynamic=True)

    def expected(x, r, w):
        return torch.cat((rms(x + r, w), x + r))

    for rows, pitch in ((3, 20), (5, 20), (5, 24), (3, 20)):
        x, r = (torch.randn(rows, n, device=device)[:, :12] for n in (pitch, 28))
        tensors = [each.requires_grad_() for each in (x, r, torch.randn(12, device=device))]
        assert_trains_alike(compiled, expected, tensors)


def test_layers_reuse_memory_share_launchers_and_leave_out_statistics(device, monkeypatch):
    def layers(norm, x, weights):
        for weight in weights:
            x = norm(x, weight)
        return x

    prepare, prepared = call_site._RUNNER.prepare_site, []
    monkeypatch.setattr(
        call_site._RUNNER, "prepare_site", lambda *a: prepared.append(a) or prepare(*a)
    )
    x, weights = torch.randn(7, 44, device=device), [*torch.randn(5, 44, device=device)]
    compiled = torch.compile(lambda: layers(nc.rms_norm, x, weights), fullgraph=True)
    lines = lines_of_code(compiled)
    assert_same(compiled(), layers(rms, x, weights))
    assert sum(line.startswith("buf") and "empty_strided" in line for line in lines) == 2
    assert len(prepared) == 1


def test_quantised_results_and_integer_inputs(device):
    """Other tests hold the eager results to the oracle."""
    formats = nc.FP8(block=32, row_multiple=4), nc.INT8(), nc.MXFP8(swizzle=True), nc.NVFP4()

    def several(x, table, positions):
        found = [each for kind in formats for each in nc.rms_norm(x, quantize=kind)]
        return *found, *nc.qk_norm_rope(x, x, None, None, table, table, positions=positions)

    given = torch.randn(5, 64), torch.randn(9, 32), torch.tensor([3, 0, 8, 1, 1])
    given = [each.to(device) for each in given]
    compiled = torch.compile(several, fullgraph=True)
    for found, expected in zip(compiled(*given), several(*given), strict=True):
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (found, expected)))


def test_inputs_that_change_between_calls(device):
    """Inductor may pass any alignment, and one tensor twice."""
    compiled = torch.compile(lambda x, r: nc.add_rms_norm(x[1:], r[1:])[0], fullgraph=True)
    memory = torch.randn(200, device=device)
    for first, second in ((0, 0), (0, 64), (1, 64), (64, 3)):
        x, r = (memory[start : start + 30].view(5, 6) for start in (first, second))
        assert_same(compiled(x, r), rms(x[1:] + r[1:]))


def test_empty_negated_and_freed_inputs(device):
    compiled = torch.compile(nc.rms_norm, fullgraph=True, dynamic=False)
    weight = torch.randn(8, device=device, requires_grad=True)
    compiled(torch.randn(0, 8, device=device), weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))
    x = torch.randn(3, 8, device=device)
    with torch.no_grad():
        assert_same(compiled(x, weight), rms(x, weight))
        weight.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="weight needs"):
            compiled(x, weight)
    y = torch.empty_like(x)
    site = call_site.call_site("row_norm", ROW_NORM.encode(ROW_NORM.make_options(), ()), ("x", "y"))
    site((), (torch._neg_view(x), y))
    assert_same(y, rms(-x))


@config.patch(fx_graph_cache=True)
def test_cached_code_is_not_used_once_the_generated_call_has_changed(device, monkeypatch):
    def misses():
        torch.compiler.reset()
        counters.clear()
        assert_same(torch.compile(nc.rms_norm)(x, eps=0), torch.rms_norm(x, [8], None, 0))
        return counters["inductor"]["fxgraph_cache_miss"]

    x = torch.randn(5, 8, device=device)
    misses()
    assert misses() == 0
    monkeypatch.setattr(inductor, "_FORMAT", uuid.uuid4().int)
    assert misses() == 1


def test_a_dispatch_mode_still_sees_the_operator(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    x, seen = torch.randn(3, 8, device=device, requires_grad=True), []
    compiled, dy = torch.compile(nc.rms_norm, fullgraph=True), torch.randn_like(x)
    torch.autograd.grad(compiled(x), x, dy)
    y = compiled(x)
    with Recorder():
        found = torch.autograd.grad(y, x, dy)
    assert "normcupy.row_norm_backward.default" in seen
    assert_same(*found, *torch.autograd.grad(rms(x), x, dy.double()))


def test_inside_a_condition(device):
    def branch(x, weight, flag):
        return torch.cond(flag, lambda x: nc.rms_norm(x, weight), lambda x: nc.rms_norm(x), (x,))

    x, weight = torch.randn(3, 8, device=device), torch.randn(8, device=device)
    compiled = torch.compile(branch, fullgraph=True)
    for flag in (True, False):
        found = compiled(x, weight, torch.tensor(flag, device=device))
        assert_same(found, rms(x, weight if flag else None))


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_cuda_graphs(dynamic):
    def block(norm, x, weight):
        return norm(norm(x, weight).sin(), weight)

    compiled = torch.compile(
        lambda *t: block(nc.rms_norm, *t), mode="reduce-overhead", dynamic=dynamic
    )
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        tensors = [torch.randn(s, device="cuda", requires_grad=True) for s in ((700, 64), (64,))]
        torch.compiler.cudagraph_mark_step_begin()
        y, expected = compiled(*tensors), block(rms, *tensors)
        assert_same(y, expected)
        dy = torch.randn_like(y)
        found = torch.autograd.grad(y, tensors, dy)
        for pair in zip(found, torch.autograd.grad(expected, tensors, dy.double()), strict=True):
            assert_same(*pair)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


CACHED = """
import torch, normcupy as nc
from checks import assert_close
x = torch.randn(3, 8)
y = torch.compile(lambda x: nc.rms_norm(x, eps={eps}), fullgraph=True)(x)
assert_close(y.numpy(), torch.nn.functional.rms_norm(x.double(), (8,), eps={eps}))
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.no_gpu
def test_another_process_runs_the_cached_code():
    script = CACHED.format(eps=time.time() / 2**40)  # which no earlier run has left in the cache
    assert [int(run_python(script)) for _ in range(2)] == [0, 1]


@pytest.mark.no_gpu
def test_aot_inductor_calls_the_operator(tmp_path):
    from normcupy.torch import RMSNorm

    module, x = RMSNorm(8, eps=1e-6), torch.randn(3, 8)
    program = torch.export.export(module, (x,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    assert_same(torch._inductor.aoti_load_package(path)(x), rms(x))
