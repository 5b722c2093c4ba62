"""Pickles of stored format 1 look for FP8 in this module."""

from normcupy.formats import FP8

__all__ = ["FP8"]
