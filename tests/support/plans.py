"""Plans for real devices, made with no device and no memory."""

from functools import partial

import formulas

from normcupy._base.dtypes import FLOATS, NUMPY_DTYPES
from normcupy._base.layout import Spec, dense_strides
from normcupy._cuda.device import H100, Device
from normcupy._fuse import trace
from normcupy._ops import FUSED, FUSED_BACKWARD, GATED, GROUP_NORM, LINEAR, ROW_NORM

DEVICES = {
    75: Device("T4", 75, 40, 64 << 10, 4 << 20, 1),
    80: Device("A100", 80, 108, 163 << 10, 40 << 20, 1),
    89: Device("RTX 4090", 89, 128, 99 << 10, 72 << 20, 1),
    90: H100,
    100: Device("B200", 100, 148, 227 << 10, 126 << 20, 16),
    120: Device("RTX 5090", 120, 170, 99 << 10, 96 << 20, 8),
}


def spec(shape, dtype="bfloat16", order=None, padding=0):
    """`padding` is left unused at the end of every axis."""
    return Spec(tuple(shape), dense_strides([n + padding for n in shape], order), dtype)


def both_passes(op, inputs, options, device, dy=None):
    """The forward plan, and the backward one with every gradient unless the result is quantised."""
    plans = []

    def run(op, inputs, options, wanted):
        results = {
            name: result.spec() for name, result in op.results(inputs, options, wanted).items()
        }
        plans.append(op.plan(inputs | results, options, device))
        return results

    results = run(op, inputs, options, op.statistics)
    if not op.stores(inputs, options):
        cotangents = {name: each for name, each in results.items() if name not in op.statistics}
        cotangents |= {"y": dy} if dy else {}
        op.vjp(run, *op.save_for_backward(inputs, results, options), cotangents, list(inputs))
    return plans


def row_norm(device, shape, dtype="bfloat16", like_x=(), weight=None, **options):
    inputs = dict.fromkeys(("x", *like_x), spec(shape, dtype))
    parameters = ("weight", "bias") if options.get("centered") else ("weight",)
    inputs |= dict.fromkeys(parameters, spec(weight or shape[-1:], dtype))
    return both_passes(ROW_NORM, inputs, ROW_NORM.options_type(**options), device)


def group_norm(
    device, shape, dtype="bfloat16", channels_last=False, pre_bias=False, groups=32, **options
):
    order = (0, *range(2, len(shape)), 1) if channels_last else None
    inputs = {"x": spec(shape, dtype, order)} | dict.fromkeys(
        ("weight", "bias"), spec(shape[1:2], dtype)
    )
    inputs |= {"pre_bias": spec(shape[:2], dtype)} if pre_bias else {}
    return both_passes(GROUP_NORM, inputs, GROUP_NORM.options_type(groups, **options), device)


def gated(device, shape, dtype="bfloat16", **options):
    return both_passes(GATED, {"x": spec(shape, dtype)}, GATED.options_type(**options), device)


def fused(device, shapes, formula, dtype="bfloat16", order=None):
    """`formula` is one of formulas.py's. `order` is the first array's in memory."""
    kinds = [trace.ArrayKind(NUMPY_DTYPES[dtype], len(shape)) for shape in shapes]
    traced = trace.trace(partial(formula, formulas.OURS), shapes, (), kinds)
    inputs = {
        name: spec(shapes[place], dtype, None if place else order)
        for name, (place,) in zip(FUSED.inputs, traced.arrays, strict=False)
    }
    return both_passes(
        FUSED, inputs, FUSED.options_type(traced.formula, traced.numbers, traced.axis), device
    )


def products(device, shapes, formula, dtype="bfloat16"):
    kinds = [trace.ArrayKind(NUMPY_DTYPES[dtype], len(shape)) for shape in shapes]
    traced = trace.trace(formula, shapes, (), kinds)
    places = zip(LINEAR.inputs, traced.arrays, strict=False)
    specs = {name: spec(shapes[place], dtype) for name, (place,) in places}
    options = LINEAR.options_type(traced.formula, traced.numbers, traced.axis)
    specs |= {name: result.spec() for name, result in LINEAR.results(specs, options).items()}
    return [LINEAR.plan(specs, options, device)]


def launches(plans):
    return [launch for plan in plans for launch in plan.launches]


def random_image(device, draw):
    """GroupNorm's plans for any sizes, layouts and mix of dtypes. `draw` is a `random.Random`."""
    groups = draw.choice([1, 2, 3, 8, 32, 64])
    channels = groups * draw.choice([1, 2, 3, 4, 5, 6, 7, 10, 15, 33, 40, 1001])
    side = min(draw.choice([1, 3, 8, 16, 61, 128, 512, 1024]), int((2**31 / channels) ** 0.5))
    shape, orders = (draw.choice([1, 2, 9]), channels, side, side), [None, *[(0, 2, 3, 1)] * 3]
    inputs = {"x": spec(shape, draw.choice(FLOATS), draw.choice(orders))}
    for name in draw.sample(["weight", "bias", "pre_bias"], draw.randrange(4)):
        inputs[name] = spec((channels,), draw.choice(FLOATS))
    options = GROUP_NORM.options_type(groups, dtype=draw.choice([None, None, *FLOATS]))
    dy = spec(shape, options.dtype or inputs["x"].dtype, draw.choice(orders))
    return both_passes(GROUP_NORM, inputs, options, device, dy)


def assert_shared_memory_fits(device, launch, static):
    """A cooperative launch fails unless all the blocks that its plan counts on fit."""
    assert static <= 48 << 10
    resident = -(-launch.blocks // device.multiprocessors) if launch.cooperative else 1
    reserved = 1024 if device.capability >= 80 else 0
    shared = -(-(static + launch.shared_bytes) // 256) * 256
    assert resident * (shared + reserved) <= device.shared_bytes + reserved


def with_integers(device, shape):
    """A formula that reads, computes with and stores integers and bools."""

    def formula(x, mask, labels, counts):
        kept = mask & (labels != -100)
        y = x * kept / kept.sum(-1, keepdims=True).astype(x.dtype)
        return formulas.OURS.maximum(y, 0.0), x > 0, counts * counts - 1, labels + 1

    arrays = zip(
        [shape, shape, (shape[0], 1), shape], ("bfloat16", "bool", "int64", "int8"), strict=True
    )
    inputs = {name: spec(*each) for name, each in zip(("x", "a1", "a2", "a3"), arrays, strict=True)}
    kinds = [trace.ArrayKind(NUMPY_DTYPES[each.dtype], 2) for each in inputs.values()]
    traced = trace.trace(formula, [*inputs.values()], (), kinds)
    options = FUSED.options_type(traced.formula, (), traced.axis)
    results = {
        name: r.spec() for name, r in FUSED.results(inputs, options, ("statistics",)).items()
    }
    saved = inputs | {"statistics": results["statistics"], "dy0": results["y0"], "dx": inputs["x"]}
    return [
        FUSED.plan(inputs | results, options, device),
        FUSED_BACKWARD.plan(saved, options, device),
    ]
