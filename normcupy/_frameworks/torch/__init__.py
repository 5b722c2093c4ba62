"""torch tensors. Importing this registers the `normcupy::` operators."""

from normcupy._frameworks.torch.adapter import ADAPTER

__all__ = ["ADAPTER"]
