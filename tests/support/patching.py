"""Small models, and the check that patching one changes nothing."""

import copy

import pytest
import torch

import normcupy.torch as nct

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
STEPWISE, GEMMA = "rms_norm(eps=1e-06, rounding=stepwise)", "rms_norm(eps=1e-06, weight_offset=1)"
TANH = "geglu(approximate=tanh)"
# Each family's own settings, and what the report must say of it.
FAMILIES = {
    "llama": ({}, {STEPWISE, "swiglu()"}),
    "mistral": ({}, {STEPWISE, "swiglu()"}),
    "qwen2": ({}, {STEPWISE, "swiglu()"}),
    "qwen3": ({}, {STEPWISE, "swiglu()"}),
    "gemma": ({}, {GEMMA, TANH}),
    "gemma2": ({}, {GEMMA, TANH}),
    "gemma3_text": ({}, {GEMMA, TANH}),
    "olmo2": ({}, {"rms_norm(eps=1e-05)", "swiglu()"}),
    "phi3": ({}, {"rms_norm(eps=1e-05, rounding=stepwise)", "swiglu(packing=gate_up)"}),
    "cohere": ({}, {"layer_norm(eps=1e-05)", "swiglu()"}),
    "gpt_oss": (
        {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
        {"rms_norm(eps=1e-05)", "swiglu(packing=interleaved, up_offset=1, limit=7.0, alpha=1.702)"},
    ),
}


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


class Launches(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += [operator._opname] * (operator.namespace == "normcupy")
        return operator(*args, **(kwargs or {}))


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
        report = nct.patch(model)
        with Launches() as launches, torch.no_grad():
            run(model)
        after = outcome()
    assert launches.names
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
    """Results and gradients. Gives the names of our ops that ran."""
    found = []
    for module in (patched, plain):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        torch.manual_seed(0)
        y = module(*leaves)
        wave = torch.arange(y.numel(), device=y.device).reshape(y.shape).sin().to(y.dtype)
        found.append((y, *torch.autograd.grad(y, [*leaves, *module.parameters()], wave)))
    assert_like(found[0][0], found[1][0], precision)
    for ours, theirs in list(zip(*found, strict=True))[1:]:
        assert_like(ours.contiguous(), theirs.contiguous(), precision)
    with Launches() as launches, torch.no_grad():
        patched(*tensors)
    return launches.names


def pair(module):
    """The module patched, a copy that is not, and the report."""
    plain = copy.deepcopy(module)
    return module, plain, nct.patch(module)


TOKENS = torch.arange(3, 17).reshape(2, 7)


def norm_class(family, ending):
    module = __import__(f"transformers.models.{family}.modeling_{family}", fromlist=["*"])
    return next(kind for name, kind in vars(module).items() if name.endswith(ending))
