"""The emulator and the checks must notice a wrong kernel: each of these plants one."""

import numpy as np
import pytest
from backends import TINY_HOPPER, Emulated
from checks import BF16, check, inputs

pytestmark = pytest.mark.no_gpu

ROWS, WIDE, IMAGE = (
    ("layer_norm", (7, 1288)),
    ("rms_norm", (7, 40_000)),
    ("group_norm", (2, 16, 64, 64)),
)
FAULTS = {
    "a missing factor": (ROWS, "(in.rstd * (", "(real(1) * (", "dx: error"),
    "a variance merged without its cross term": (
        IMAGE,
        "delta * count, m2",
        "0 * count, m2",
        "y: error",
    ),
    "a dropped mask": (
        ROWS,
        "vector < FULL_VECTORS || place(vector) * VEC - lead < WIDTH",
        "true",
        "out of bounds|outside",
    ),
    "a missing barrier": (
        ROWS,
        "WARPS] = value;\n      sync_block();",
        "WARPS] = value;",
        "y: error nan",
    ),
    "an unwritten result": (
        ROWS,
        "stores = active &&",
        "stores = row > 0 &&",
        "y: error nan",
    ),
    "a load before the PDL wait": (
        ROWS,
        "  pdl_wait();\n",
        "",
        "PDL wait",
    ),
    "a misaligned access": (
        ROWS,
        "layout.views[VIEW].offset;",
        "layout.views[VIEW].offset + 2;",
        "misaligned",
    ),
    "no wait for the cluster to start": (
        WIDE,
        "(CLUSTERED) cluster_wait();",
        "(CLUSTERED);",
        "before its cluster",
    ),
    "no wait for the mbarrier": (
        WIDE,
        "mbarrier_wait(mbarrier, round / 2);",
        "",
        "error|has ended",
    ),
    "no wait for a copy": (IMAGE, "cp_async_wait<AHEAD - 1>();", ";", "y: error nan"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    (name, shape), old, new, symptom = FAULTS[fault]
    backend = Emulated("faulty", TINY_HOPPER, edits=((old, new),))
    options = {"num_groups": 2} if name == "group_norm" else {}
    with pytest.raises(AssertionError, match=symptom), np.errstate(invalid="ignore"):
        check(backend, name, inputs(name, shape, BF16), **options)
