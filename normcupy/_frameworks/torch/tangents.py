"""Whether forward mode reaches a call."""

from collections.abc import Collection
from typing import Any

import torch
from torch.autograd import forward_ad

from normcupy._frameworks.torch import private, storage


class Found(Exception):
    """Raised by a Function's `jvp`, which torch calls if any transform around it has a tangent."""


def _in_dual_level(tensor: torch.Tensor) -> bool:
    """Whether a dual level is open. Outside one, any tensor is its own primal. The tensor must not
    be mapped by vmap."""
    return forward_ad.unpack_dual(tensor).primal is not tensor


def are_possible(x: torch.Tensor) -> bool:
    """Tests quickly whether x could have a tangent. Dynamo's graphs enter a dual level without
    telling `forward_ad`, so a tracer's or a transform's tensor may always be in one."""
    return type(x) is not torch.Tensor or storage.is_transformed(x) or _in_dual_level(x)


def is_dual(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor, level=0).tangent is not None


def is_hidden_dual(tensor: Any) -> bool:
    """Whether it is a plain tensor with a tangent that `are_possible` and the eager guards miss."""
    return storage.is_plain(tensor) and not _in_dual_level(tensor) and is_dual(tensor)


def check_not_inductor() -> None:
    """Refuses a dual tensor in Inductor's code. Its kernels ignore tangents, and may overwrite our
    result while the result keeps its old tangent."""
    if not torch.compiler.is_compiling() and private.is_called_by_inductor():
        raise NotImplementedError(
            "code that Inductor compiled has no forward mode (jvp) for dual tensors; "
            "compile a function that calls torch.func.jvp, or call this one uncompiled"
        )


class _Probe(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_forward()  # which the generated vmap rule counts on

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise Found


def reach(tensors: Collection[torch.Tensor]) -> bool:
    """Whether any of the tensors has a tangent, in the innermost transform or in any around it."""
    if _in_dual_level(torch.func.debug_unwrap(next(iter(tensors)))):
        try:
            _Probe.apply(*tensors)
        except Found:
            return True
    return False
