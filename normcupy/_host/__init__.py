"""The three families in NumPy, with the kernels' rounding rules.

Each function takes its operands by name, arranged by the op, and fills the results among them.
It reads every input before it writes, since an output may be an input.
"""
