"""Cross-entropy as models spell it, against eager torch."""

import functools

import pytest
import torch
import torch.nn.functional as F
from eager import agrees, leaf
from torch.utils.checkpoint import checkpoint
from torch_programs import Backend

from normcupy.torch._rewrite import rewrite

CLASSES = 24


def flat(z, y, **options):
    return F.cross_entropy(z.reshape(-1, CLASSES), y.reshape(-1), **options)


def also_returned(z, y):
    wide = z.float()
    return flat(wide, y) + wide[0, 0, 0]


def updated_later(z, y):
    loss = flat(h := z * 2, y)
    return loss + h.mul_(2).mean()


def masked_in_place(z, y):
    losses = flat(z.float(), y, reduction="none")
    losses *= y.flatten() > 3
    return losses


FUSED = {
    "float": lambda z, y: flat(z.float(), y),
    "narrow": flat,
    "sum": lambda z, y: flat(z.float(), y, reduction="sum", label_smoothing=0.1),
    "none": masked_in_place,
    "module": lambda z, y: torch.nn.CrossEntropyLoss(ignore_index=3)(z[0], y[0].abs() % CLASSES),
    "shift": lambda z, y: flat(z.float()[:, :-1].contiguous(), y[:, 1:]),
    "fewer classes": lambda z, y: F.cross_entropy(
        z.float()[..., :8].flatten(0, 1), y.flatten() % 8
    ),
    "other rows": lambda z, y: F.cross_entropy(z.float().view(-1, 48), y[:, :3].flatten()),
    "transposed": lambda z, y: flat(z.transpose(0, 1).float(), y.T, reduction="none"),
    "soft cap": lambda z, y: flat(2.0 * torch.tanh(z.float() / 2.0), y),
    "two numbers": lambda z, y: flat(torch.tanh(z.float() / 2.0) * 3.0, y),
    "nll": lambda z, y: F.nll_loss(
        z.log_softmax(-1, dtype=torch.float32).flatten(0, 1), y.view(-1)
    ),
    "all ignored": lambda z, y: flat(z.float(), y * 0 - 100),
    "one row": lambda z, y: flat(z[0, 0], y[0, :1], reduction="none"),
    "shared": also_returned,
    "checkpoint": lambda z, y: checkpoint(flat, z.float(), y, use_reentrant=False),
}
LEFT = {
    "weights": lambda z, y: flat(z.float(), y, weight=z[0, 0].detach().float().abs()),
    "probabilities": lambda z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "classes first": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "another axis": lambda z, y: F.nll_loss(z[0].log_softmax(0), y[0]),
    "no softmax": lambda z, y: F.nll_loss(z[0], y[0]),
    "huge ignored label": lambda z, y: flat(z, y % CLASSES, ignore_index=-(2**63)),
    "old name": lambda z, y: flat(z, y, reduction="elementwise_mean"),
    "updated later": updated_later,
}


def batch(device="cpu", dtype=torch.float32, length=6):
    z = (3 * torch.randn(2, length, CLASSES, device=device)).to(dtype).requires_grad_()
    y = torch.randint(CLASSES, (2, length), device=device)
    y[0, 1] = -100
    return z, y


def loss_and_gradient(function, z, y):
    loss = function(z, y)
    return loss, torch.autograd.grad(loss, z, torch.rand_like(loss))


def has_loss(backend):
    return any("cross-entropy" in each for each in backend.fused)


@pytest.mark.filterwarnings("ignore:reduction=.elementwise_mean")
@pytest.mark.parametrize("name", FUSED | LEFT)
def test_spellings(name, device):
    function = (FUSED | LEFT)[name]
    backend = agrees(lambda wrap: loss_and_gradient(wrap(function), *batch(device)), fuses=False)
    assert has_loss(backend) == (name in FUSED)
    assert ("soft cap + cross-entropy" in backend.fused) == (name == "soft cap")


@pytest.mark.parametrize("name", ["float", "shift", "soft cap", "nll"])
def test_only_the_narrow_logits_are_saved(name, device):
    (z, y), saved = batch(device, torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = torch.compile(FUSED[name], backend=Backend())(z, y)
    large = {each.untyped_storage().data_ptr() for each in saved if each.numel() > z.numel() / 2}
    assert large == {z.data_ptr()}
    expected = FUSED[name](z, y)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, z) for each in (loss, expected)))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_eagers_dtype(autocast, device):
    z, y = batch(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss, dtype = torch.compile(flat, backend=Backend())(z, y), flat(z, y).dtype
    torch.testing.assert_close(loss, flat(z.double(), y).to(dtype))


def test_second_derivatives_and_other_lengths():
    def scenario(wrap):
        function, found = wrap(FUSED["shift"]), []
        for z, y in (batch(length=length) for length in (6, 5, 9)):
            (first,) = torch.autograd.grad(function(z, y), z, create_graph=True)
            found += [first, *torch.autograd.grad(first.square().sum(), z)]
        return found

    assert agrees(scenario).fused == ["cross-entropy"] * 2


def test_an_update_of_the_logits_before_the_backward_pass_raises():
    z, y = leaf(2, 6, CLASSES) * 1, batch()[1]
    with torch.autograd.graph.save_on_cpu():
        loss = torch.compile(flat, backend=Backend())(z, y)
    z += 1
    with pytest.raises(RuntimeError, match="out of place"):
        loss.backward()


def test_losses_made_without_gradients_may_be_updated_with_them():
    def scenario(wrap):
        with torch.no_grad():
            losses = wrap(flat)(*batch(), reduction="none")
        losses *= (weights := leaf(12))
        return torch.autograd.grad(losses.sum(), weights)

    assert has_loss(agrees(scenario))


def test_a_wrapper_that_has_taken_torchs_name_is_run(monkeypatch):
    own = F.cross_entropy

    @functools.wraps(own)
    def sharpened(z, y):
        return own(z * 9, y)

    def backend(module, inputs):
        # Dynamo takes the wrapper for torch's function if it was there before the first trace.
        (node,) = module.graph.find_nodes(op="call_function", target=own)
        node.target = sharpened
        monkeypatch.setattr(F, "cross_entropy", sharpened)
        return rewrite(module).run

    z, y = leaf(8, CLASSES), torch.arange(8)
    found = torch.compile(lambda z, y: own(z, y), backend=backend)(z, y)
    torch.testing.assert_close(found, sharpened(z, y))
