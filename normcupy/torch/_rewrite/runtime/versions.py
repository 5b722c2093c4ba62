"""Notices an update in place of a tensor that we saved, where eager ops keep another.

Autograd checks no versions under saved-tensor hooks, and its own error would not say what to do.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from normcupy._frameworks.torch.private import version_of

Witnesses = Sequence[tuple[torch.Tensor, int]]
_MODIFIED = "modified by an inplace operation"
_REMEDY = (
    "normcupy has fused some ops, whose backward pass reads their input where eager ops keep a "
    "copy. Write that update out of place, as in `h = h + layer(h)`, or leave the module that "
    "reads the tensor out: pass its name to patch(model, exclude=...), or wrap its call in "
    "torch.compiler.disable."
)
_NOTHING = torch.empty(0, device="cpu")


def witnesses_of(tensors: Iterable[torch.Tensor]) -> Witnesses:
    """Pairs each version with a tensor that shares the version counter, but not the memory."""
    found = [(each.detach(), version_of(each)) for each in tensors if not each.is_inference()]
    for witness, _ in found:
        witness.data = _NOTHING
    return found


def check(witnesses: Witnesses) -> None:
    if any(version_of(witness) != version for witness, version in witnesses):
        raise RuntimeError(
            f"one of the variables needed for gradient computation has been {_MODIFIED}. {_REMEDY}"
        )


def watch(result: torch.Tensor, tensors: Iterable[torch.Tensor]) -> None:
    """Makes the result's backward pass raise if one of the tensors has been updated by then."""
    if type(result) is torch.Tensor and result.grad_fn:  # A compiler does its own checks.
        witnesses = witnesses_of(tensors)
        result.grad_fn.register_prehook(lambda _: check(witnesses))


def saved_tensors(ctx: Any, witnesses: Witnesses) -> Sequence[Any]:
    if witnesses:
        check(witnesses)
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if _MODIFIED not in str(error):
            raise
        raise RuntimeError(f"{error}\n{_REMEDY}") from None
