"""Linear layers of a few rows, which run on our kernel with the steps around them."""

import copy

import pytest
import torch
from patching import assert_near, regions_run, small_model, transformers, with_our_products
from torch.nn import functional as F
from torch_programs import Backend, check, long_strides, noise, sharing

import normcupy.torch as nct
from normcupy._ops import LINEAR


@pytest.fixture
def ours(monkeypatch):
    with_our_products(monkeypatch)


def norm(x, gain):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def layer(x, gain, q, k, v, bias, gate, down):
    h = norm(x, gain)
    mixed = F.linear(h, q, bias).sin() * torch.cat([F.linear(h, k), F.linear(h, v)], -1).cos()
    x = x + F.dropout(F.linear(mixed.cumsum(-1), q), 0.1, training=False)
    h = norm(x, gain)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, down.T.contiguous()), down)


def mlp(x, gain, gate, up, down):
    h = norm(x, gain)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


MLP = [(2, 3, 16), (16,), (24, 16), (24, 16), (16, 24)]


@pytest.mark.parametrize("backend", [None, "normcupy_inductor"])
def test_an_mlp_takes_two_calls(ours, device, backend):
    with torch.profiler.profile() as profile:
        found = check(mlp, MLP, device, learned=False, backend=backend, dynamic=False)
    if backend is None:
        assert found.fused == ["RMSNorm + linear + SwiGLU", "linear + add"]
    else:
        assert "normcupy::linear" in {event.name for event in profile.events()}


def test_the_kernel_runs_what_the_rewriter_writes(ours, emulated, monkeypatch):
    def run(arrays, options):
        results = emulated.call(LINEAR, [*map(arrays.get, LINEAR.inputs)], options, (), None)
        arrays["y0"][...] = results[0]

    monkeypatch.setattr(LINEAR, "run_on_host", run)
    before = len(emulated.launches)
    check(mlp, MLP, learned=False)
    assert [each.kernel.name for each in emulated.launches[before:]] == ["linear"] * 2


def test_the_head_takes_the_last_norm(ours, device):
    def head(x, gain, weight):
        return F.linear(norm(x, gain)[:, -1:, :], weight)

    backend = check(head, [(2, 1, 16), (16,), (50, 16)], device, learned=False)
    assert backend.fused == ["RMSNorm + linear"]


def test_a_computed_weight_stays_torchs(ours, device):
    shapes = [(1, 1, 16), (16,), (16, 16), (8, 16), (8, 16), (16,), (24, 16), (16, 24)]
    backend = check(layer, shapes, device, learned=False)
    assert backend.code.count("linear_layers(") == 4
    assert {"RMSNorm + linear", "linear + add"} <= {*backend.fused}


@pytest.mark.parametrize(("rows", "learned"), [(9, False), (2, True)])
def test_more_rows_and_gradients_stay_torchs(ours, device, rows, learned):
    assert "linear_layers" not in check(mlp, [(rows, 16), *MLP[1:]], device, learned).code


def returns_steps(x, w, r):
    h = norm(x, r[0])
    y = F.linear(h, w)
    return h, y, y + r


def updates_between(x, w, r):
    h = x * 2
    a = F.linear(h, w)
    w.mul_(2)
    b = F.linear(h, w)
    r.add_(1)
    return a + r, b * a


def updates_the_input(x, w, r):
    h = x + 1
    x.neg_()
    return (F.linear(h, w).add_(r) * 2,)


def adds_what_comes_later(x, w, r):
    return (F.linear(x, w) + F.linear(x.sin(), w) * r.cos(),)


def broadcasts_the_product(x, w, r):
    return F.linear(x[:1], w) + r, F.linear(x, w).sum(-1, keepdim=True)


def takes_the_residuals_layout(x, w, r):
    return (r.T.contiguous().T + F.linear(x, w),)


def repeats_one_layer(x, w, r):
    return *(F.linear(x, w) for _ in range(4)), F.linear(x.softmax(0), w).double()


@pytest.mark.parametrize(
    "function",
    [
        returns_steps,
        updates_between,
        updates_the_input,
        adds_what_comes_later,
        broadcasts_the_product,
        takes_the_residuals_layout,
        repeats_one_layer,
    ],
)
def test_values_layouts_and_aliases_are_eagers(ours, device, function):
    def run(called):
        given = noise([(4, 16), (16, 16), (4, 16)], device, learned=False)
        return [*called(*given), *given]

    backend = Backend()
    found, expected = run(torch.compile(function, backend=backend, fullgraph=True)), run(function)
    assert "linear_layers" in backend.code
    assert sharing(found) == sharing(expected)
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine.dtype, long_strides(mine)) == (theirs.dtype, long_strides(theirs))
        assert_near(mine, theirs, 1e-5)


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_a_patched_model_generates_the_same_tokens(ours, device, family):
    model = small_model(family).to(device).eval()
    plain, prompt = copy.deepcopy(model), torch.tensor([[3, 9, 4]], device=device)
    nct.patch(model)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with regions_run() as regions:
        found, expected = (each.generate(prompt, **options) for each in (model, plain))
    assert_near(torch.stack(found.logits), torch.stack(expected.logits), 1e-4)
    assert any("linear" in each for each in regions)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8])
@torch.no_grad()
def test_a_bfloat16_decoder_layer_takes_four_products_by_default(rows):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3)
    torch.manual_seed(0)
    model = transformers.LlamaModel(config).to("cuda", torch.bfloat16).eval()
    exact, tokens = copy.deepcopy(model).float(), torch.arange(rows, device="cuda")[:, None]
    nct.patch(model)
    with regions_run() as regions:
        found = model(tokens).last_hidden_state
    assert_near(found.float(), exact(tokens).last_hidden_state, 1e-2)
    assert {"RMSNorm + linear", "linear + add", "RMSNorm + linear + SwiGLU"} <= {*regions}
