"""Finds the regions of an fx graph that one of our ops can replace. It does not know who traced it.

A region is matched by its structure, which proves the formula. Whether our op can take a call's
dtypes, shapes and strides is decided when the region runs.
"""

from normcupy.torch._regions.find import Match, find_regions

__all__ = ["Match", "find_regions"]
