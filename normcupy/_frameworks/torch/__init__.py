"""torch tensors."""

from normcupy._frameworks.torch.adapter import ADAPTER

__all__ = ["ADAPTER"]
