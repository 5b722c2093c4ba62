"""Matrix products whose results are wider than their operands."""

import torch
from torch import Tensor


def _has_out_dtype(a: Tensor) -> bool:
    """Whether torch takes `out_dtype=torch.float32` for this operand. Elsewhere it raises."""
    if not a.is_cuda or not a.numel():
        return False
    if a.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return a.dtype == torch.bfloat16 and torch.cuda.get_device_capability(a.device) >= (8, 0)


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies two matrices, or two batches of them. Autocast must be off."""
    if _has_out_dtype(a):
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=dtype)
    return a.to(dtype) @ b.to(dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Adds the product of two matrices to the total, in place."""
    if _has_out_dtype(a):
        return torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    return total.addmm_(a.to(total.dtype), b.to(total.dtype))
