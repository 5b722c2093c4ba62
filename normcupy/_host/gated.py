"""Gated activations."""

import numpy as np

from normcupy._host.activation import activate
from normcupy._host.numeric import Array, Arrays, store, widened
from normcupy._host.quantize import store_y
from normcupy._options import GatedOptions, unpack


def _unpacked(arrays: Arrays, options: GatedOptions) -> dict[str, Array]:
    """The operands with x as the gate alone, and dx as its gradient."""
    parts = dict(arrays)
    if "up" not in arrays:
        parts["x"], parts["up"] = unpack(arrays["x"], options.packing)
        if "dx" in arrays:
            parts["dx"], parts["dup"] = unpack(arrays["dx"], options.packing)
    return parts


def _factors(gate: Array, up: Array, options: GatedOptions) -> tuple[Array, Array, Array]:
    """The activated gate, its slope, and what it multiplies."""
    if options.limit is not None:
        gate, up = np.minimum(gate, options.limit), np.clip(up, -options.limit, options.limit)
    activated, slope = activate(options.activation, gate, options.alpha)
    return activated, slope, up + options.up_offset if options.up_offset else up


def forward(arrays: Arrays, options: GatedOptions) -> None:
    gate, up = widened(_unpacked(arrays, options), "x", "up")
    activated, _, factor = _factors(gate, up, options)
    store_y(arrays, activated * factor, gate.ndim - 1, options)


def backward(arrays: Arrays, options: GatedOptions) -> None:
    arrays = _unpacked(arrays, options)
    gate, up, dy = widened(arrays, "x", "up", "dy")
    activated, slope, factor = _factors(gate, up, options)
    dgate, dup = dy * slope * factor, dy * activated
    if options.limit is not None:
        dgate = np.where(gate > options.limit, 0, dgate)
        dup = np.where(np.abs(up) > options.limit, 0, dup)
    store(arrays, "dx", dgate)
    store(arrays, "dup", dup)
