"""The derivatives that could not be right, and so raise."""

import traceback
from typing import Any

import torch

from normcupy._frameworks.torch import storage, tangents
from normcupy._frameworks.torch.gradients import records_gradient


class _Refused(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_forward()  # which the generated vmap rule counts on

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "a backward function that is given its statistics has no second derivative or jvp, "
            "since it cannot tell how they depend on x; differentiate the forward function twice"
        )

    jvp = backward


def without_derivative(tensor: torch.Tensor) -> torch.Tensor:
    """An argument of a backward op whose statistics come from the caller."""
    if records_gradient([tensor]) or storage.is_transformed(tensor) or tangents.reach([tensor]):
        return _Refused.apply(tensor)
    return tensor


def check_not_inductor() -> None:
    """Inductor's kernels ignore tangents, and may overwrite our result while it keeps its own.

    Its programs call an operator as any other code does, so only the stack tells them apart.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if not torch.compiler.is_compiling() and any(m.startswith("torch._inductor") for m in modules):
        raise NotImplementedError(
            "code that Inductor compiled has no forward mode (jvp) for dual tensors; "
            "compile a function that calls torch.func.jvp, or call this one uncompiled"
        )
