"""Other libraries' names and defaults, for any framework's arrays."""

from normcupy.compat import flaggems, flashinfer

__all__ = ["flaggems", "flashinfer"]
