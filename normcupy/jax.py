"""Importing this registers normcupy's custom call with XLA.

Any call on a JAX array does the same, so it is needed only to run a deserialised program first.
"""

from normcupy._frameworks import jax as _jax  # noqa: F401

__all__: list[str] = []
