"""DLPack: how arrays cross between frameworks, and the adapter for any other producer of it."""

from normcupy._frameworks.dlpack.adapter import ADAPTER

__all__ = ["ADAPTER"]
