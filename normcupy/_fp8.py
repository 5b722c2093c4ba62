"""Pickles look for FP8 in this module."""

from normcupy.formats import FP8

__all__ = ["FP8"]
