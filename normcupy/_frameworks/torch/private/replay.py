"""The private names of torch's that replaying CUDA graphs uses."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._C import _construct_storage_from_data_pointer as storage_at
from torch._C import (
    _get_cublas_allow_fp16_accumulation,
    _get_cudnn_deterministic,
    _get_cudnn_enabled,
    _get_cudnn_sdp_enabled,
    _get_deterministic_algorithms,
    _get_flash_sdp_enabled,
    _get_fp32_precision_getter,
    _get_math_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
    _get_sdp_priority_order,
    _set_sdp_priority_order,
    _set_sdp_use_cudnn,
    _set_sdp_use_flash,
    _set_sdp_use_math,
    _set_sdp_use_mem_efficient,
)
from torch._dynamo import maybe_mark_dynamic
from torch.utils._pytree import tree_leaves

__all__ = ["maybe_mark_dynamic", "storage_at"]

_C: Any = torch._C
DYNAMO = torch._dynamo.__name__


def attention_settings() -> tuple[Any, ...]:
    """Gives the switches that choose a back end of attention. Dynamo guards none of them."""
    return (
        _get_flash_sdp_enabled(),
        _get_mem_efficient_sdp_enabled(),
        _get_math_sdp_enabled(),
        _get_cudnn_sdp_enabled(),
        *_get_sdp_priority_order(),
    )


def set_attention_settings(
    flash: bool, efficient: bool, math: bool, cudnn: bool, *order: Any
) -> None:
    _set_sdp_use_flash(flash)
    _set_sdp_use_mem_efficient(efficient)
    _set_sdp_use_math(math)
    _set_sdp_use_cudnn(cudnn)
    _set_sdp_priority_order([*order])


def precision_settings() -> tuple[Any, ...]:
    """Gives the switches that choose how matmuls and convolutions round."""
    return (
        _get_cublas_allow_fp16_accumulation(),
        _get_cudnn_enabled(),
        _get_cudnn_deterministic(),
        _get_deterministic_algorithms(),
        _get_fp32_precision_getter("cuda", "conv"),
        _get_fp32_precision_getter("cuda", "matmul"),
    )


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Whether it has a storage, which a sparse or a batched tensor does not."""
    return _C._has_storage(tensor)


def saved_memory(nodes: Iterable[Any]) -> set[int] | None:
    """Gives the addresses of the storages that autograd's nodes have saved. It gives None if one
    hides them, as the update of a view does."""
    saved = []
    for node in nodes:
        if node.name().endswith("CopySlices"):
            return None
        names = (each for each in dir(node) if each.startswith(("_saved_", "saved_tensors")))
        try:
            saved += [getattr(node, each) for each in names]
        except RuntimeError:
            return None
        saved += getattr(node, "__dict__", {}).values()
    tensors = (each for each in tree_leaves(saved) if isinstance(each, torch.Tensor))
    return {each.untyped_storage().data_ptr() for each in tensors if has_own_memory(each)}


def outside_batched_gradients() -> Any:
    """Gives a context in which random ops work, even under `is_grads_batched=True`."""
    return _C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_C._parse_dispatch_key("VmapMode")))


def holds_its_values(tensor: torch.Tensor) -> bool:
    """Whether its memory has its elements as they are, with no flag that stands for more."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return has_own_memory(tensor) and not is_lazy


def begin_allocating(device: int, pool: Any) -> None:
    """Sends this thread's allocations to a pool, which is then never released."""
    _C._cuda_beginAllocateCurrentThreadToPool(device, pool)


def end_allocating(device: int, pool: Any) -> None:
    _C._cuda_endAllocateToPool(device, pool)
