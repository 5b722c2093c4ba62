"""NVRTC compiles RoPE's kernels, and those of formulas that quantise."""

import plans
import pytest
from nvrtc import compiled, figure
from plans import spec

from normcupy._ops import FUSED, ROPE

pytestmark = pytest.mark.no_gpu


def rope_plans(device, size, table, positions=None, **options):
    side = {"weight": spec((size,)), "cos": spec(table), "sin": spec(table)}
    side |= {"positions": spec((64, 1), positions)} if positions else {}
    inputs = {"x": spec((64, 8, size)), **side, "k": spec((64, 2, size))}
    inputs |= {f"k_{name}": each for name, each in side.items()}
    return plans.both_passes(ROPE, inputs, ROPE.options_type(**options), device)


@pytest.mark.parametrize("capability", [75, 90, 120])
def test_every_adapter_compiles(capability):
    device = plans.DEVICES[capability]
    made = rope_plans(device, 80, (99, 16), "int64", rotary_dim=32, interleaved=True)
    formula = (
        "1;array:0;array:1;rope:half 0 1 1;quantize:e2m1,e4m3,16,0,1,1 2;"
        "quantize:int8,float32,0,0,1,0 2;result:float32 3;result:float32 4"
    )
    inputs, options = {"x": spec((64, 128)), "a1": spec((64,))}, FUSED.options_type(formula)
    results = {name: each.spec() for name, each in FUSED.results(inputs, options).items()}
    kernels = {
        each.kernel
        for each in plans.launches([*made, FUSED.plan(inputs | results, options, device)])
    }
    assert {"fused_forward", "fused_backward", "scatter"} <= {each.name for each in kernels}
    for kernel in kernels:
        assert " atom." not in compiled(kernel, capability)[0]


@pytest.mark.parametrize(("size", "interleaved"), [(64, False), (128, True), (256, False)])
def test_the_usual_heads_take_one_launch_of_whole_vectors_and_spill_nothing(size, interleaved):
    (launch,) = rope_plans(plans.H100, size, (99, size // 2), "int32", interleaved=interleaved)[
        0
    ].launches
    ptx, log = compiled(launch.kernel, 90)
    assert figure(r"(\d+) bytes stack frame", log) == 0
    assert "ld.global.u16" not in ptx
