"""How what a fused function returns maps to the results of its op."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from normcupy._base.dtypes import FLOATS
from normcupy._formula.graph import Node
from normcupy._fuse.paths import expanded
from normcupy._fuse.symbol import Quantized, Symbol, Total


class StandIn:
    """An array with no memory, whose dtype is NumPy's, that stands for one of `framework`."""

    framework = "numpy"


def mean_loss(total: Any, counted: Any) -> Any:
    with np.errstate(invalid="ignore"):  # The mean of no losses is NaN.
        return total / counted.sum(dtype=total.dtype)


class Slot(NamedTuple):
    place: int  # among the op's results, or the function's arguments
    takes_out: bool = False
    is_argument: bool = False  # whether an argument is returned, as a format's given scales are
    dropped: tuple[int, ...] = ()  # the reduced axes that the function's result lacks
    is_total: bool = False  # whether the function's result is the sum of all elements
    counted: int | None = None  # the place of the mask whose count divides that sum

    def finished(self, results: Sequence[Any]) -> Any:
        """Gives the function's result, where it lacks axes that the op's has."""
        y = results[self.place]
        if isinstance(y, StandIn):
            return y
        if not self.is_total:
            kept = (n for axis, n in enumerate(y.shape, -y.ndim) if axis not in self.dropped)
            return y.reshape(tuple(kept))
        return y.sum() if self.counted is None else mean_loss(y.sum(), results[self.counted])


class Group(NamedTuple):
    members: tuple["Returned", ...]
    make: Callable[[Any], Any]


Returned = Slot | Group


def _symbols(returned: Any) -> Iterator[Symbol]:
    if isinstance(returned, tuple) and returned:
        for each in returned:
            yield from _symbols(each)
    elif isinstance(returned, Symbol) and returned.type.is_array:
        yield returned
    else:
        raise TypeError(
            "a fused function must return an array that it computed, or a tuple of them"
        )


def _stored(result: Symbol) -> tuple[Node, str]:
    dtype = result.type.dtype
    if dtype in FLOATS:
        return result.value_of(result), dtype
    return result.integer_of(result, "uint8" if dtype == "bool" else dtype), dtype


class Results:
    """A traced function's results. `stored` has the op's results and their dtypes, without the
    scales of quantised results, which the op puts after them."""

    def __init__(self, returned: Any) -> None:
        self.stored: list[tuple[Node, str]] = []
        quantized: dict[Node, int] = {}
        symbols, places = [*_symbols(returned)], []
        self.needs_float64 = any(each.needs_float64 for each in symbols)
        for each in symbols:
            if isinstance(each, Total):
                parts = each.counted, each.losses
                self.stored += [_stored(part) for part in parts if part is not None]
            elif not isinstance(each, Quantized):
                self.stored.append(_stored(each))
            elif each.node not in quantized:
                quantized[each.node] = len(self.stored)
                self.stored.append((each.node, "float32"))
            places.append(quantized.get(each.node, len(self.stored) - 1))

        slots: list[Slot] = []
        for each, place in zip(symbols, places, strict=True):
            if isinstance(each, Total):
                counted = None if each.counted is None else place - 1
                dropped = each.losses.dropped
                slots.append(Slot(place, dropped=dropped, is_total=True, counted=counted))
            elif not isinstance(each, Quantized) or not each.is_scale:
                slots.append(Slot(place, Slot(place, True) not in slots, dropped=each.dropped))
            elif (given := each.node.inputs[-1]).op == "array" and _is_the_scale(each.node):
                slots.append(Slot(given.detail[0], is_argument=True))
            else:
                slots.append(Slot(len(self.stored) + [*quantized].index(each.node)))
        self.returned = _arranged(returned, iter(slots))


def _is_the_scale(node: Node) -> bool:
    """Whether a `quantize` node has a scale that it uses as it is, unlike NVFP4's global one."""
    return len(node.inputs) == 2 and node.detail[1] == "float32"


def _arranged(returned: Any, slots: Iterator[Slot]) -> Returned:
    if not isinstance(returned, tuple):
        return next(slots)
    members = tuple(_arranged(each, slots) for each in returned)
    return Group(members, getattr(type(returned), "_make", tuple))


def place_outs(out: Any, returned: Returned, outs: list[Any]) -> None:
    """Puts the arrays of `out` in their places in `outs`. `out` has the form of what is returned,
    but one array may stand for a quantised pair."""
    is_several = isinstance(out, tuple | list)
    if out is None:
        return
    if isinstance(returned, Slot):
        if is_several:
            raise TypeError("out must be one array, as the function's result is")
        if not returned.takes_out:
            raise TypeError(
                "scales are always allocated, as a total loss is, and a result takes one out; "
                "pass None"
            )
        outs += [None] * (returned.place + 1 - len(outs))
        outs[returned.place] = expanded(out, returned.dropped) if returned.dropped else out
        return
    members = returned.members
    if not is_several and [getattr(each, "takes_out", None) for each in members] == [True, False]:
        out = out, None
    elif not is_several or len(out) != len(members):
        raise TypeError(
            f"out must be a tuple of {len(members)} arrays, as the function's result is"
        )
    for each in zip(out, members, strict=True):
        place_outs(*each, outs)
