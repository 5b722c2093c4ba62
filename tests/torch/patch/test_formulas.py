"""A patched module does what its own code does: its values, dtypes, strides and side effects."""

import copy
import functools
import itertools
import math
import random
import sys
import types

import pytest
import torch
from eager import our_masks
from patching import (
    assert_like,
    compare,
    kinds_in,
    norm_class,
    pair,
    regions_run,
    scrambled,
    small_model,
)
from torch import nn
from torch.nn import functional

import normcupy.torch as nct

HALF, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(1 + torch.randn(16) / 3), 1e-2, formula

    def forward(self, x):
        return self.formula(self, x)


def has_norm(regions):
    return bool(kinds_in(regions) & {"rmsnorm", "layernorm"})


def ms(x):
    return x.square().mean(-1, keepdim=True)


def rms(m, x):
    return x * torch.rsqrt(ms(x) + m.eps)


def scaled_in_place(m, x):
    y = rms(m, x)
    y.mul_(2)
    return y * m.weight


def source_changed_midway(m, x):
    x = x + 0
    scale = torch.rsqrt(ms(x.detach()) + m.eps)
    x += 1
    return x * scale * m.weight


def catches(m, x):
    try:
        return rms(m, x) * m.weight + x.view(7)
    except RuntimeError:
        return rms(m, x) * m.weight


def under_no_grad(m, x):
    with torch.no_grad():
        weight = m.weight * 1
    return rms(m, x) * weight + m.weight


def draws_before_a_branch(m, x):
    y = functional.dropout(rms(m, x) * m.weight, 0.5)
    return y * y.data if m.training else y


def grows_an_axis(m, x):
    while x.ndim < 3:
        x = x[None]
    return (rms(m, x) * m.weight)[0]


def updated_afterwards(m, x):
    x = x + 0
    y = rms(m, x.double()).float() * m.weight
    x += y
    return x


# Each formula, and whether a norm must be fused in it.
NORMS = {
    "divided": (lambda m, x: m.weight * x / (ms(x) + m.eps).sqrt(), True),
    "by a power": (lambda m, x: x * ((x * x).mean(1, True) + m.eps) ** -0.5 * m.weight, True),
    "by a reciprocal": (lambda m, x: x * (1 / (m.eps + ms(x)).sqrt()) * (m.weight + 2), True),
    "squared weight": (lambda m, x: rms(m, x) * m.weight**2, True),
    "clamped weight": (lambda m, x: rms(m, x) * m.weight.clamp(max=1), True),
    "halved": (lambda m, x: rms(m, x) * m.weight / math.sqrt(4), True),
    "dropout": (lambda m, x: functional.dropout(rms(m, x) * m.weight, 0.5, m.training), True),
    "scaled in place": (scaled_in_place, True),
    "biased variance": (
        lambda m, x: (
            (x - x.mean(-1, True)) / (x.var(-1, False, True) + m.eps).sqrt() * m.weight
        ),
        True,
    ),
    "unbiased variance": (
        lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + m.eps).sqrt() * m.weight,
        False,
    ),
    "centred only above": (
        lambda m, x: (x - x.mean(-1, True)) * torch.rsqrt(ms(x) + m.eps) * m.weight,
        False,
    ),
    "eps outside the root": (lambda m, x: m.weight * x / (ms(x).sqrt() + m.eps), False),
    "detached statistic": (lambda m, x: m.weight * x / (ms(x).detach() + m.eps).sqrt(), False),
    "clamped above": (lambda m, x: m.weight * x.clamp(-9, 9) / (ms(x) + m.eps).sqrt(), False),
    "summed": (lambda m, x: m.weight * x / (x.square().sum(-1, True) + m.eps).sqrt(), False),
    "scaled eps": (lambda m, x: m.weight * x / torch.add(ms(x), m.eps, alpha=3).sqrt(), False),
    "source changed midway": (source_changed_midway, False),
    "draws before a branch": (draws_before_a_branch, False),
    "branches on values": (lambda m, x: rms(m, x) * (m.weight if x.any() else 2), True),
    "grows an axis": (grows_an_axis, True),
    "updated afterwards": (updated_afterwards, False),
    "too few chunks": (lambda m, x: torch.cat([*(rms(m, x) * m.weight).chunk(7, -1)], 1), True),
    "catches": (catches, False),
    "under no_grad": (under_no_grad, False),
    "`is` on a dtype": (lambda m, x: rms(m, x) * m.weight * (2 if x.dtype is F32 else 1), False),
}  # fmt: skip


@pytest.mark.parametrize("name", NORMS)
@our_masks()
def test_a_norm_computes_what_its_own_code_does(device, name):
    formula, fuses = NORMS[name]
    state = torch.random.get_rng_state()
    patched, plain, _ = pair(Norm(formula).to(device).eval())
    for training in (False, True):
        torch.random.set_rng_state(state)
        x = (torch.randn(5, 16) + 1).to(device) * 10.0 ** torch.arange(-2, 3, device=device)[
            :, None
        ]
        regions = compare(patched.train(training), plain.train(training), x)
        assert has_norm(regions) or not fuses


def test_side_effects_happen_once_in_each_call():
    seen = []

    def counts(m, x):
        m.calls += 1
        return rms(m, x)

    def logs(m, x):
        seen.append(1)
        return rms(m, x)

    def draws(m, x):
        return rms(m, x) * random.random()

    model, x = nn.Sequential(*map(Norm, (counts, logs, draws))), torch.randn(3, 16)
    model[0].calls = 0
    patched, plain, _ = pair(model)
    results = []
    for each in (patched, plain):
        random.seed(0)
        results.append(torch.stack([each(x), each(x)]))
    assert_like(*results)
    assert (patched[0].calls, seen) == (2, [1] * 4)


FACTOR = 1.0


class Settings:
    factor = 1.0


def enclosing():
    factor = 1.0

    def change(_):
        nonlocal factor
        factor = 3.0

    return lambda m, x: rms(m, x) * m.weight * factor, change


def setting(path, value):
    *owners, name = path.split(".")
    return lambda m: setattr(functools.reduce(getattr, owners, m), name, value)


# A formula, and a change to something that it reads.
CHANGES = {
    "eps": lambda: (lambda m, x: rms(m, x) * m.weight, setting("eps", 2.0)),
    "formula": lambda: (
        lambda m, x: rms(m, x) * m.weight,
        setting("formula", lambda m, x: rms(m, x) + m.weight),
    ),
    "config": lambda: (
        lambda m, x: rms(m, x) * m.weight * m.config.factor,
        setting("config.factor", 3.0),
    ),
    "new attribute": lambda: (
        lambda m, x: rms(m, x) * m.weight * getattr(m, "extra", 1),
        setting("extra", 3),
    ),
    "list": lambda: (
        lambda m, x: rms(m, x) * m.weight * sum(m.config.terms),
        lambda m: m.config.terms.append(2),
    ),
    "dict": lambda: (
        lambda m, x: rms(m, x) * m.weight * m.config.named["a"],
        lambda m: m.config.named.update(a=3),
    ),
    "class attribute": lambda: (
        lambda m, x: rms(m, x) * m.weight * Settings.factor,
        lambda m: setattr(Settings, "factor", 3.0),
    ),
    "attribute of its own class": lambda: (
        lambda m, x: rms(m, x) * m.weight * type(m).factor * m.__class__.factor,
        lambda m: setattr(Norm, "factor", 3.0),
    ),
    "inherited attribute": lambda: (
        lambda m, x: rms(m, x) * m.weight * m.factor,
        lambda m: setattr(Norm, "factor", 3.0),
    ),
    "attribute of a Python module": lambda: (
        lambda m, x: rms(m, x) * m.weight * sys.modules[__name__].FACTOR,
        lambda m: globals().update(FACTOR=3.0),
    ),
    "global": lambda: (
        lambda m, x: rms(m, x) * m.weight * FACTOR,
        lambda m: globals().update(FACTOR=3.0),
    ),
    "closure": enclosing,
    "weight": lambda: (
        lambda m, x: rms(m, x) * m.weight,
        setting("weight", nn.Parameter(torch.arange(16.0))),
    ),
}


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_anything_that_the_code_reads_takes_effect(name, monkeypatch):
    monkeypatch.setattr(Settings, "factor", 1.0)
    monkeypatch.setattr(Norm, "factor", 1.0, raising=False)
    monkeypatch.setitem(globals(), "FACTOR", 1.0)
    formula, change = CHANGES[name]()
    module, x = Norm(formula), torch.randn(3, 16)
    module.config = types.SimpleNamespace(factor=1.0, terms=[1], named={"a": 1})
    patched, plain, report = pair(module)
    before = patched(x)
    assert_like(before, plain(x))
    change(patched), change(plain)
    assert not torch.allclose(plain(x), before)
    assert_like(patched(x), plain(x))
    assert has_norm(compare(patched, plain, x))
    assert not report.left


@pytest.mark.no_gpu
def test_an_attribute_that_never_settles_takes_few_graphs():
    patched, plain, report = pair(Norm(lambda m, x: rms(m, x) * m.weight))
    for step in range(14):
        patched.eps = plain.eps = 0.1 + step / 10
        assert compare(patched, plain, torch.randn(3, 16))
    assert report.graphs == 2


def test_like_layers_keep_their_own_numbers(device):
    class ByDepth(norm_class("llama", "RMSNorm")):
        def forward(self, x):
            return super().forward(x) / math.sqrt(self.layer_idx + 1)

    model = scrambled(nn.ModuleList(ByDepth(16) for _ in range(12))).to(device)
    for index, layer in enumerate(model):
        layer.layer_idx = index
    patched, plain, _ = pair(model)
    for layers in zip(patched, plain, strict=True):
        assert has_norm(compare(*layers, torch.randn(3, 16, device=device)))


def test_weights_that_are_empty_while_patching(device):
    """As ZeRO-3 leaves them between uses."""
    model = small_model("gemma").to(device)
    tokens = torch.arange(3, 9, device=device)[None]
    expected, weights = model(tokens).logits, [p.data for p in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    report = nct.patch(model, blocks=False)
    for parameter, values in zip(model.parameters(), weights, strict=True):
        parameter.data = values
    assert_like(model(tokens).logits, expected)
    assert has_norm([report.replaced["model.norm"]])
    assert not report.left


class Mlp(nn.Module):
    def __init__(self, formula, act=None):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.act, self.formula = act or nn.SiLU(), formula

    def forward(self, x):
        return self.down(self.formula(self, self.gate(x), self.up(x)))


def glu(m, g, u):
    return m.act(g) * u


def clamps_in_half(m, g, u):
    h = glu(m, g, u)
    return h.clamp(-0.05, 0.05) if h.dtype == torch.float16 else h


def clamps_if_large(m, g, u):
    h = glu(m, g, u)
    return h.clamp(-0.05, 0.05) if h.abs().max() > 1 else h


def tanh_gelu(cubic):
    inner = math.sqrt(2 / math.pi)
    return lambda m, g, u: 0.5 * g * (1 + torch.tanh(inner * (g + cubic * g**3))) * u


MLPS = {
    "clamps in float16": (clamps_in_half, None, True),
    "clamps if large": (clamps_if_large, None, True),
    "in place": (glu, nn.SiLU(inplace=True), True),
    "relu": (glu, nn.ReLU(), True),
    "scaled gate": (lambda m, g, u: u * m.act(g * 0.3), None, True),
    "quick gelu": (lambda m, g, u: g * torch.sigmoid(1.702 * g) * (u + 2), None, True),
    "tanh gelu": (tanh_gelu(0.044715), None, True),
    "erf gelu": (lambda m, g, u: g * 0.5 * (1 + torch.erf(g / math.sqrt(2))) * u, None, True),
    "clamped alike": (lambda m, g, u: glu(m, g.clamp(max=1), u.clamp(-1, 1)), None, True),
    "clamped otherwise": (lambda m, g, u: glu(m, g.clamp(max=1), u.clamp(-2, 1)), None, True),
    "nearly gelu": (tanh_gelu(0.0447), None, False),
    "shifted sigmoid": (lambda m, g, u: g * torch.sigmoid(g + 0.01) * u, None, False),
    "gate used after": (lambda m, g, u: glu(m, g, u) + g, nn.SiLU(inplace=True), False),
    "mish": (glu, nn.Mish(), False),
}


@pytest.mark.parametrize("name", MLPS)
def test_an_mlp_computes_what_its_own_code_does(device, name):
    formula, act, fuses = MLPS[name]
    torch.manual_seed(0)
    patched, plain, _ = pair(Mlp(formula, act).to(device))
    for dtype, scale in ((F32, 0.1), (F32, 4), (HALF, 1)):
        x = torch.randn(2, 3, 8, device=device, dtype=dtype) * scale
        regions = compare(patched.to(dtype), plain.to(dtype), x)
        assert len(regions) == 1 + (formula is clamps_if_large) or not fuses


def test_a_multiplier_or_an_activation_changed_after_patching(device):
    config = types.SimpleNamespace(
        hidden_size=8, intermediate_size=12, mlp_bias=False, hidden_act="silu",
        mlp_multipliers=(1.0, 1.0),
    )  # fmt: skip
    patched, plain, report = pair(norm_class("falcon_h1", "FalconH1MLP")(config).to(device))
    x = torch.randn(3, 8, device=device)
    for change in (
        setting("down_multiplier", 0.25),
        setting("gate_multiplier", 3.0),
        setting("act_fn", nn.GELU()),
        setting("act_fn.approximate", "tanh"),
    ):
        change(patched), change(plain)
        assert kinds_in(compare(patched, plain, x)) & {"silu", "gelu"}
    assert not report.left
    patched.act_fn = plain.act_fn = nn.Mish()
    assert not kinds_in(compare(patched, plain, x))


@pytest.mark.no_gpu
def test_what_a_child_sets_while_it_runs_is_not_read_early():
    class Remembers(nn.Linear):
        def forward(self, x):
            self.rows = len(x)
            return super().forward(x)

    module = Mlp(lambda m, g, u: glu(m, g, u) / m.up.rows)
    module.up = Remembers(8, 12)
    module(torch.randn(1, 8))
    patched, plain, _ = pair(module)
    compare(patched, plain, torch.randn(5, 8))


@pytest.mark.parametrize("dtype", [HALF, torch.float8_e4m3fn, torch.int32], ids=str)
def test_rounding_on_purpose_is_kept(device, dtype):
    patched, plain, _ = pair(Norm(lambda m, x: rms(m, x.to(dtype).float()) * m.weight))
    x = 9 * torch.randn(3, 16, device=device)
    assert_like(patched.to(device)(x), plain.to(device)(x))


def convnext(data_format):
    return norm_class("convnext", "ConvNextLayerNorm")(4, data_format=data_format)


LAYERS = {
    "llama": lambda: norm_class("llama", "RMSNorm")(4),
    "gemma": lambda: norm_class("gemma", "RMSNorm")(4),
    "t5": lambda: norm_class("t5", "T5LayerNorm")(4),
    "cohere": lambda: norm_class("cohere", "LayerNorm")(4),
    "vitdet": lambda: norm_class("vitdet", "LayerNorm")(4),
    "convnext first": lambda: convnext("channels_first"),
    "convnext last": lambda: convnext("channels_last"),
    "LayerNorm": lambda: nn.LayerNorm((3, 4)),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_layout_gives_the_originals_strides(device, name):
    torch.manual_seed(0)
    patched, plain, _ = pair(
        scrambled(LAYERS[name]()).to(device, F64 if name[0].isupper() else F32)
    )
    shape, fused = (2, 4, 3, 4), 0
    orders = (0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0), (1, 0, 2, 3)
    for order, padding in zip(orders, (1, 0, 0, 1), strict=True):
        whole = torch.randn([shape[axis] + padding for axis in order]).to(plain.weight)
        x = whole.permute([order.index(axis) for axis in range(4)])[:2, :4, :3, :4]
        fused += len(compare(patched, plain, x, precision=F32))
    assert fused >= (2 if name == "RMSNorm" else 4)
    compare(patched, plain, x[:1, :, :1].expand(shape), precision=F32)


# The dtypes of the input and of the weights, and whether autocast is on.
MIXES = [
    (F32, F32, True), (HALF, HALF, False), (BF16, BF16, False), (BF16, F32, True),
    (HALF, F32, False), (F32, BF16, False), (F64, F32, False),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", LAYERS)
def test_every_mix_of_dtypes_gives_the_originals_dtype(device, name):
    torch.manual_seed(0)
    patched, plain, _ = pair(scrambled(LAYERS[name]()).to(device))
    x, fused = torch.randn(2, 4, 3, 4, device=device), 0
    for x_dtype, dtype, autocast in MIXES:
        patched.to(dtype), plain.to(dtype)
        with torch.autocast(device, BF16, enabled=autocast), torch.no_grad():
            try:
                expected = plain(x.to(x_dtype))
            except RuntimeError:  # torch's own norms refuse some mixes
                continue
            with regions_run() as regions:
                found = patched(x.to(x_dtype))
        coarsest = next(d for d in (BF16, HALF, F32, F64) if d in (x_dtype, dtype, F32))
        assert_like(found, expected, coarsest)
        assert regions or x_dtype != dtype or dtype == F64
        fused += len(regions)
    assert fused >= 3


def test_keywords_are_the_originals(device):
    x = torch.randn(3, 4, device=device)
    for name, keyword in (("RMSNorm", "x"), ("llama", "hidden_states")):
        patched, plain, report = pair(LAYERS[name]().to(device))
        with regions_run() as regions:
            assert_like(patched(**{keyword: x}), plain(x))
        assert regions
        assert not report.left
        for args, kwargs in (((), {}), ((x, x), {}), ((x,), {keyword: x}), ((), {"input": x})):
            with pytest.raises(TypeError, match="argument"):
                patched(*args, **kwargs)


@pytest.mark.no_gpu
def test_a_hook_on_a_child_may_change_or_keep_anything():
    scaled = pair(Mlp(lambda m, g, u: glu(m, g, u) * getattr(m, "factor", 1)))[:2]
    in_place, kept = pair(Mlp(glu, nn.SiLU(inplace=True)))[:2], []
    for module in scaled:
        module.gate.register_forward_hook(lambda _, x, y, m=module: setattr(m, "factor", len(y)))
    for module in in_place:
        module.gate.register_forward_hook(lambda _, x, y: kept.append(y))
    compare(*scaled, torch.randn(3, 8))
    compare(*in_place, torch.randn(3, 8))
    assert torch.equal(kept[0], kept[1])


@pytest.mark.no_gpu
def test_a_child_that_returns_a_tuple():
    class WithBias(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    module = Mlp(lambda m, g, u: glu(m, g, u[0]) * (1 if u[1] is None else 2))
    module.up = WithBias(8, 12)
    compare(*pair(module)[:2], torch.randn(3, 8))


@pytest.mark.no_gpu
def test_like_modules_that_differ_in_having_a_key():
    def formula(m, x):
        return rms(m, x) * m.weight * (m.table["a"] if m.training else 1)

    model = nn.Sequential(Norm(formula), Norm(formula)).eval()
    model[0].table, model[1].table = {}, {"a": 2}
    assert has_norm(compare(*pair(model)[:2], torch.randn(3, 16)))


def test_an_activation_with_a_child_of_its_own(device, diffusers):
    from diffusers.models.transformers.transformer_flux2 import Flux2FeedForward

    patched, plain, _ = pair(Flux2FeedForward(8).to(device))
    assert kinds_in(compare(patched, plain, torch.randn(2, 3, 8, device=device))) & {"silu", "gelu"}


@pytest.mark.parametrize("kind", ["layer", "group", "rms"])
def test_one_module_in_call_after_call_of_the_same_size(kind, device):
    """Repeat calls go straight to a launcher, which must notice all that the first looked at."""
    torch.manual_seed(0)
    makers = {"layer": lambda: nn.LayerNorm(16), "group": lambda: nn.GroupNorm(2, 16)}
    plain = scrambled(makers.get(kind, lambda: Norm(lambda m, x: rms(m, x) * m.weight))())
    exact, plain = copy.deepcopy(plain).double(), plain.to(device)
    nct.patch(patched := copy.deepcopy(plain))
    x = torch.randn(2, 16, 4, 16).bfloat16().float()
    layouts = (
        x,
        x.contiguous(memory_format=torch.channels_last),
        x.view(4, 16, 2, 16),
        x.mT.contiguous().mT,
    )
    calls = [*itertools.product(layouts, (False, True), (False, True))] * 2
    random.Random(0).shuffle(calls)
    for x, autocast, grad in calls:
        given = x.to(device, BF16 if autocast and device == "cuda" else F32)
        with torch.autocast(device, BF16, enabled=autocast), torch.set_grad_enabled(grad):
            ours, eager = patched(given), plain(given)
        assert (ours.dtype, ours.stride(), ours.requires_grad) == (
            eager.dtype,
            eager.stride(),
            grad,
        )
        torch.testing.assert_close(ours.cpu().double(), exact(x.double()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [F32, torch.int64])
def test_a_last_division_by_one_still_makes_integers_floats(dtype):
    class Block(Norm):
        def forward(self, x, a):
            return (a + a) / 1.0 if x.ndim == 1 else rms(self, x) * self.weight

    Block.__name__ = "ScaledRMSNorm"
    module, a = Block(rms), torch.arange(3).to(dtype)
    assert nct.patch(module, blocks=False).replaced
    result = module(torch.ones(16), a)
    assert result.dtype == F32 and result.tolist() == [0, 2, 4]
