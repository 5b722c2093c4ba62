"""The ops on NumPy arrays.

Each takes its operands by name, arranged by the op, and fills the results among them.
"""
