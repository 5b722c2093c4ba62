"""Each way in which torch takes forward-mode and higher derivatives."""

from functools import partial

import torch
from checks import assert_close
from torch import func
from torch.autograd import forward_ad, functional, grad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def like(tensor, seed=0):
    """The same values in every dtype and on every device."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(tensor.shape, generator=generator).mul(16).round() / 16
    return values.to(tensor.device, tensor.dtype)


def directions(tensors, seed=1):
    return tuple(like(tensor, seed + i) for i, tensor in enumerate(tensors))


def leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def loss_of(f):
    return lambda *tensors: f(*tensors).sin().sum()


def every(tensors):
    return tuple(range(len(tensors)))


def jvp(f, tensors):
    return func.jvp(f, tuple(tensors), directions(tensors))


def jvp_of_jvp(f, tensors):
    inner = directions(tensors, 9)
    return jvp(lambda *given: func.jvp(f, given, inner)[1], tensors)


def dual(f, tensors, chosen=None):
    with forward_ad.dual_level():
        duals = [
            forward_ad.make_dual(t, like(t, i)) if chosen is None or i in chosen else t
            for i, t in enumerate(tensors)
        ]
        return [tuple(forward_ad.unpack_dual(each)) for each in tree_leaves(f(*duals))]


def third_order(f, tensors):
    tensors, found = leaves(tensors), []
    value = loss_of(f)(*tensors)
    for order in range(3):
        found.append(grad(value, tensors, create_graph=True))
        pairs = zip(found[-1], directions(tensors, order), strict=True)
        value = sum((gradient * direction).sum() for gradient, direction in pairs)
    return found


def dual_cotangent(f, tensors):
    y = f(*(tensors := leaves(tensors)))
    return dual(lambda dy: grad(y, tensors, dy), [like(y, 5)])


def cotangent_gradient(f, tensors):
    y = f(*(tensors := leaves(tensors)))
    dy = like(y).requires_grad_()
    return grad(sum(g.sin().sum() for g in grad(y, tensors, dy, create_graph=True)), dy)


def gradient_of(f):
    return func.grad(lambda tensors: loss_of(f)(*tensors))


def mapped(mode):
    def run(f, tensors):
        stacked = [torch.stack([t, t + like(t)]) for t in tensors]
        return func.vmap(lambda *given: mode(f, given))(*stacked)

    return run


def hessian(f, tensors):
    return func.hessian(loss_of(f), (0, len(tensors) - 1)[: len(tensors)])(*tensors)


def jacrev_of_jacrev(f, tensors):
    return func.jacrev(func.jacrev(loss_of(f), len(tensors) - 1), every(tensors))(*tensors)


def with_hooks(f, tensors):
    with torch.autograd.graph.save_on_cpu():
        return third_order(f, tensors)


MODES = {
    "jvp": jvp,
    "jvp(jvp)": jvp_of_jvp,
    "jvp(vmap)": lambda f, ts: jvp(func.vmap(f), [t[None] for t in ts]),
    "jacfwd": lambda f, ts: func.jacfwd(f, every(ts))(*ts),
    "hessian": hessian,
    "jacrev(jacrev)": jacrev_of_jacrev,
    "vmap(hessian)": mapped(hessian),
    "vmap(jacrev(jacrev))": mapped(jacrev_of_jacrev),
    "grad(jvp)": lambda f, ts: gradient_of(lambda *given: jvp(f, given)[1])(ts),
    "grad(grad(grad))": lambda f, ts: gradient_of(
        lambda *a: gradient_of(lambda *b: gradient_of(f)(b)[0])(a)[-1]
    )(ts),
    "grad(grad(vmap))": lambda f, ts: gradient_of(lambda *a: gradient_of(func.vmap(f))(a)[0])(
        [t[None] for t in ts]
    ),
    "backward(grad)": lambda f, ts: grad(gradient_of(f)(ts := leaves(ts))[0].sin().sum(), ts),
    "dual": dual,
    "dual, no_grad": torch.no_grad()(dual),
    "dual(vmap)": lambda f, ts: dual(func.vmap(f), [t[None] for t in ts]),
    "dual(backward)": lambda f, ts: dual(lambda *a: grad(loss_of(f)(*a), a), leaves(ts)),
    "dual cotangent": dual_cotangent,
    "cotangent's gradient": cotangent_gradient,
    "third order": third_order,
    "hvp": lambda f, ts: functional.hvp(loss_of(f), tuple(ts), directions(ts)),
    "vectorized hessian": lambda f, ts: functional.hessian(loss_of(f), tuple(ts), vectorize=True),
    "checkpoint": lambda f, ts: third_order(partial(checkpoint, f, use_reentrant=False), ts),
    "saved tensor hooks": with_hooks,
}


def assert_alike(found, expected, what="", steps=1):
    for ours, right in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if right is None or ours is None:  # either stands for zeros
            assert all(each is None or not each.any() for each in (ours, right)), what
        else:  # The terms are of order 1, and some of the blocks of a Hessian cancel to nothing.
            sizes = right.detach().abs().max().clamp(min=1).to(ours.device)
            assert_close(ours, right, what=what, terms=sizes, sizes=sizes, steps=steps)


def doubles(tensors):
    return [tensor.detach().double().cpu() for tensor in tensors]


def check(mode, ours, expected, tensors, **options):
    tensors = [tensor.detach() for tensor in tensors]
    assert_alike(mode(ours, tensors), mode(expected, doubles(tensors)), **options)
