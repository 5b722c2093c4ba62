"""Small models, and the check that patching one changes nothing."""

import contextlib
import copy
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normcupy.torch as nct
from normcupy.torch._patch.report import Reporter
from normcupy.torch._rewrite.passes import few_rows

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# Each family's own settings, and the kinds of region that it must have.
_LLAMA, _GEMMA = ({}, {"rmsnorm", "silu"}), ({}, {"rmsnorm", "gelu"})
FAMILIES = {
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": _LLAMA,
    "phi3": _LLAMA,
    "cohere": ({}, {"layernorm", "silu"}),
    "gpt_oss": (
        {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
        {"rmsnorm", "silu"},
    ),
}
_WORDS = {
    "rmsnorm": "rms_?norm", "layernorm": "layer_?norm", "groupnorm": "group_?norm",
    "l2norm": "l2|sum", "silu": "silu|swiglu|sigmoid", "gelu": "gelu|geglu", "relu": "relu|reglu",
}  # fmt: skip


def kinds_in(regions):
    """The norms and activations that these descriptions name."""
    text = " ".join(regions).lower()
    return {kind for kind, words in _WORDS.items() if re.search(words, text)}


@contextlib.contextmanager
def regions_run():
    """Gives a list, which gains each region that any patched module runs, a copy's too."""
    regions, ran = [], Reporter.ran

    def noting(reporter, fused, *rest):
        regions.extend(fused)
        ran(reporter, fused, *rest)

    with mock.patch.object(Reporter, "ran", noting):
        yield regions


def scrambled(model):
    """Norms start as the identity, which would hide a wrong convention."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return model


def small_model(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    return scrambled(transformers.AutoModelForCausalLM.from_config(config))


def assert_near(ours, theirs, tolerance):
    """In the L2 norm, and in each element, which may be as far off as the largest's share."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    theirs = theirs.detach().double()
    error = (ours.detach().double() - theirs).abs()
    assert error.norm() < tolerance * theirs.norm()
    assert error.max() < tolerance * theirs.abs().max()


def assert_patch_changes_nothing(model, run, tolerance=1e-4):
    """Returns the report. `run(model)` gives a tensor."""

    def outcome():
        torch.manual_seed(1)
        model.zero_grad()
        y = run(model)
        y.float().sin().sum().backward()
        return y, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        keys, before = list(model.state_dict()), outcome()
        report = nct.patch(model, blocks=False)
        after = outcome()
    assert report.fused, report
    assert list(model.state_dict()) == keys
    for a, b in zip(after, before, strict=True):
        assert_near(a, b, tolerance)
    return report


_BOUNDS = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def assert_like(ours, theirs, precision=None):
    """Each element is within a few roundings of its own size and of a typical one's."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    telling = [axis for axis, size in enumerate(ours.shape) if size > 1]
    assert [ours.stride(a) for a in telling] == [theirs.stride(a) for a in telling]
    bound = _BOUNDS[precision or ours.dtype]
    typical = float(theirs.detach().double().square().mean().sqrt())
    torch.testing.assert_close(ours, theirs, rtol=bound, atol=bound * typical)


def compare(patched, plain, *tensors, precision=None):
    """Results and gradients. Gives the regions that ran."""
    found, regions = [], []
    for module in (patched, plain):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        torch.manual_seed(0)
        with regions_run() as ran:
            y = module(*leaves)
        regions += ran
        wave = torch.arange(y.numel(), device=y.device).reshape(y.shape).sin().to(y.dtype)
        found.append((y, *torch.autograd.grad(y, [*leaves, *module.parameters()], wave)))
    assert_like(found[0][0], found[1][0], precision)
    for ours, theirs in list(zip(*found, strict=True))[1:]:
        assert_like(ours.contiguous(), theirs.contiguous(), precision)
    return regions


def pair(module):
    """The module patched, a copy that is not, and the report."""
    plain = copy.deepcopy(module)
    return module, plain, nct.patch(module, blocks=False)


TOKENS = torch.arange(3, 17).reshape(2, 7)


def norm_class(family, ending):
    module = __import__(f"transformers.models.{family}.modeling_{family}", fromlist=["*"])
    return next(kind for name, kind in vars(module).items() if name.endswith(ending))


class Layer(nn.Module):
    def __init__(self, layer_idx, extra=None):
        super().__init__()
        self.layer_idx, self.extra = layer_idx, extra
        self.first, self.up = nn.LayerNorm(16), nn.Linear(16, 16)
        self.second, self.down = nn.RMSNorm(16), nn.Linear(16, 16)

    def forward(self, x, cache=None):
        x = x + self.up(self.first(x))
        if self.extra:
            x = self.extra(self, x, cache)
        return x + self.down(nn.functional.gelu(self.second(x)))


class Stack(nn.Module):
    checkpointing = None

    def __init__(self, layers=3, extra=None):
        super().__init__()
        self.layers = nn.ModuleList(Layer(index, extra) for index in range(layers))
        self.norm = nn.LayerNorm(16)

    def forward(self, x, cache=None):
        for layer in self.layers:
            if self.checkpointing is None:
                x = layer(x, cache=cache)
            else:
                x = checkpoint(layer, x, use_reentrant=self.checkpointing)
        return self.norm(x)


def trio(model):
    """The model patched, a copy that is not, and the report."""
    plain = copy.deepcopy(scrambled(model))
    return model, plain, nct.patch(model, blocks=True)


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same_step(model, plain, run, tolerance=1e-4):
    found = []
    for each in (model, plain):
        torch.manual_seed(1)
        each.zero_grad()
        y = run(each)
        y.float().sin().sum().backward()
        found.append((y, gradients(each)))
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs, tolerance)


def uncaptured(report):
    return {name: why for name, why in report.left.items() if "not captured" in why}


def assert_all_captured(report):
    assert not uncaptured(report), report
    assert report.fused


class Entry:
    def __init__(self):
        self.total = torch.zeros(16)


class Cache:
    """With the outline of transformers' caches."""

    def __init__(self, layers):
        self.layers, self.is_updated = [Entry() for _ in range(layers)], {}

    def update(self, x, layer_idx):
        entry = self.layers[layer_idx]
        entry.total = entry.total + x.sum(0)
        return entry.total

    def get_seq_length(self):
        return 0


def language_model(family="qwen3", **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_our_products(monkeypatch):
    """Has the rewriter give our kernel every few-row layer, of any size, dtype and device."""
    monkeypatch.setattr(few_rows, "beats_cublas", lambda weight: True)
    monkeypatch.setattr(few_rows, "is_large_count", lambda elements: True)
    torch.compiler.reset()
