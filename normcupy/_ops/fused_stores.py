"""A formula's quantised results. Each has the formula's whole shape, and the formula's rows."""

from collections.abc import Callable

import numpy as np

from normcupy._formula.text import parse
from normcupy._host.fused import value_of
from normcupy._host.library import Array
from normcupy._host.quantize import store_quantized, swizzled
from normcupy._layout import Shape
from normcupy._ops.base import Arrays
from normcupy._ops.quantization import checked_quantization
from normcupy._ops.quantized import block_scale_shape
from normcupy._options import FusedOptions
from normcupy.kernels.rows._stores import Store


def stores_of(options: FusedOptions) -> list[Store]:
    """With their formats checked."""
    program, stores = parse(options.formula), []
    for name, store in program.stores.items():
        numbers = dict(zip(program.numbers, options.numbers, strict=True))
        number = value_of(store.scale, numbers) if store.scale and not store.given else None
        how = checked_quantization(store.format, number)
        assert how
        stores.append(Store(name, how, store.given, store.found))
    return stores


def fill_store(
    store: Store,
    y: Array,
    arrays: Arrays,
    arranged: Callable[[Arrays], Arrays],
    row: Shape,
    batch: int,
) -> None:
    """Quantises y into its results among `arrays`. `arranged` moves the `row`'s axes to the end."""
    values, found = arrays[store.values], arrays.get(store.found)
    if store.how.swizzle:
        found = np.empty(block_scale_shape(values.shape, row[-1], store.how), np.uint8)
    given = {"x": y, "values": values, "given": arrays.get(store.given or ""), "found": found}
    views = arranged({name: each for name, each in given.items() if each is not None})
    targets = views["values"], views.get("given"), views.get("found")
    store_quantized(views["x"], y.ndim - len(row), store.how, *targets)
    if store.how.swizzle and found is not None:
        arrays[store.found].view(np.uint8)[...] = swizzled(found, row[-1], batch)
