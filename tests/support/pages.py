"""The code in the docs."""

import re

from backends import has_gpu


def python_blocks(page):
    """With no GPU, NumPy stands in for CuPy."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return blocks if has_gpu() else [b.replace("import cupy as", "import numpy as") for b in blocks]
