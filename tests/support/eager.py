"""Runs one scenario eagerly and through the rewriter, and compares what a caller could see."""

import contextlib
from unittest import mock

import torch
from masks import oracle_mask
from torch.testing import assert_close
from torch_programs import Backend

from normcupy.torch._rewrite.passes import dropout


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


def _dropout(x, p, train):
    if type(x) is not torch.Tensor or not (train and 0 < p < 1):  # Dynamo gives it fake tensors.
        return torch.dropout(x, p, train)
    dtype = torch.promote_types(x.dtype, torch.float32)
    low, high = (int(each * 2**31) for each in torch.rand(2, dtype=dtype, device=x.device).tolist())
    factors = torch.tensor(oracle_mask(x.shape, p, low + high * 2**32), dtype=dtype)
    return (x * factors.to(x.device)).to(x.dtype)


def _key_by_key(count, words, **options):
    return torch.stack([torch.rand(words, **options) for _ in range(count)])


def _in_turn():
    """On a GPU, a graph that drew its keys at once would get other numbers than eager ops."""
    return mock.patch.object(dropout, "rand", _key_by_key)


@contextlib.contextmanager
def our_masks():
    """Makes eager `F.dropout` draw a key as our graphs do, and ask the oracle for its mask."""
    with mock.patch.object(torch._VF, "dropout", _dropout), _in_turn():
        yield


def agrees(scenario, fuses=True, **tolerance):
    """`scenario(wrap)` calls the functions that it has passed to `wrap`, and gives tensors."""
    backend, found = Backend(), []
    for wrap in (lambda f: f, lambda f: torch.compile(f, backend=backend)):
        torch.manual_seed(0)
        with _in_turn() if found else our_masks():
            found.append(scenario(wrap))
    assert_close(found[1], found[0], **{"rtol": 1e-4, "atol": 1e-4, "equal_nan": True} | tolerance)
    assert backend.graphs and (backend.fused or not fuses)
    return backend
