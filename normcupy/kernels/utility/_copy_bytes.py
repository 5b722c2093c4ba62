"""Plans one launch that copies several runs of bytes."""

import itertools
import struct
from collections.abc import Sequence

from normcupy._cuda.plan import Kernel, Launch, Plan
from normcupy.kernels._view import ceil_div

SPANS = 32
_THREADS, _LOADS, _VECTOR = 256, 4, 16
_CONSTANTS = f"constexpr int SPANS = {SPANS}, BLOCK = {_THREADS}, LOADS = {_LOADS};\n"


def plan(sizes: Sequence[int]) -> Plan:
    """Plans the copy of at most SPANS runs, none of them empty. The buffers are SPANS targets and
    then SPANS sources, of which the last may be unused."""
    padded = [*sizes, *[0] * (SPANS - len(sizes))]
    shares = (ceil_div(size, _THREADS * _LOADS * _VECTOR) for size in padded)
    *first_blocks, blocks = itertools.accumulate(shares, initial=0)
    arguments = struct.pack(f"={SPANS}q{SPANS}I", *padded, *first_blocks)
    kernel, summary = Kernel("copy_bytes", _CONSTANTS), f"copies {len(sizes)} runs of bytes"
    return Plan((Launch(kernel, blocks, _THREADS, 1, False, 0, arguments, summary),))
