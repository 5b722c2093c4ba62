"""How the arrays of a formula come from the function's arguments.

While a function is traced, an array's name is a path: an argument's position, and then the steps
that a call takes from that argument. A step is a tuple that starts with its kind. A packing takes
the gate or up. A role makes the array a separate operand, and changes nothing in it.
"""

import itertools
import math
import sys
from collections.abc import Container, Sequence
from typing import Any

from normcupy._base.dtypes import dtype_name
from normcupy._base.layout import Shape
from normcupy._formula.dropout import high_word
from normcupy._formula.graph import Node, array, in_order, substituted
from normcupy._formula.library import WORD_BITS
from normcupy._ops.options import PACKINGS, unpack

Path = tuple[Any, ...]
# The roles may end a path. They are in the order of their slots.
ROLES = TABLE, POSITIONS, SCALE = "table", "positions", "scale"
# These steps give an array axes of length 1, take its one element, and take a word of a key.
EXPAND, SCALAR, KEY_WORD = "expand", "scalar", "key word"


def last_step(path: Path) -> str | None:
    return path[-1][0] if path[1:] else None


def with_step(value: Node, *step: Any, known: Container[Node] = ()) -> Node:
    """Gives the value with a further step in the paths of its arrays, but not behind the `known`
    nodes."""
    moved = {}
    for node in in_order([value], known):
        if node in known:
            moved[node] = node
        elif node.op == "array":
            moved[node] = array((*node.detail, step))
    return substituted({"": value}, moved)[""]


def _expanded_shape(shape: Shape, axes: Shape) -> Shape:
    """Inserts axes of length 1, counted from the last. Those that would lead are left out."""
    for axis in sorted(axes, reverse=True):
        if (place := len(shape) + 1 + axis) >= 0:
            shape = (*shape[:place], 1, *shape[place:])
    return shape


def expanded(value: Any, axes: Shape) -> Any:
    return value.reshape(_expanded_shape(tuple(value.shape), axes))


def rank_at(path: Path, ndim: int) -> int:
    """Gives the rank at a path's end, from its argument's."""
    for kind, *details in path[1:]:
        if kind == EXPAND:
            ndim = len(_expanded_shape((1,) * ndim, *details))
        ndim = 0 if kind in (SCALAR, KEY_WORD) else ndim
    return ndim


def _scalar(key: Any) -> Any:
    if math.prod(key.shape) != 1:
        raise ValueError(f"key has shape {tuple(key.shape)}; it must have one element")
    return key.reshape(()) if key.ndim else key


def _key_word(key: Any, place: int) -> Any:
    """Gives the low or the high word of a key in a call to JAX, which may have no 64-bit integers.
    The data of JAX's own keys has the high word first, and an older key is just that data."""
    jax = sys.modules["jax"]
    if is_jax_key(key.dtype):
        if key.ndim:
            raise ValueError(f"key has shape {tuple(key.shape)}; it must be one key")
        words = jax.random.key_data(key)
        # Only JAX's default generator has a key of two words.
        return (words if len(words) == 2 else jax.random.bits(key, (2,), "uint32"))[1 - place]
    if (dtype_name(key.dtype), tuple(key.shape)) == ("uint32", (2,)):
        return key[1 - place]
    key = _scalar(key)
    if not isinstance(key, jax.Array):
        return jax.numpy.uint32((int(key) >> 32 * place) & WORD_BITS)
    return (high_word(key) if place else key).astype("uint32")


def is_jax_key(dtype: Any) -> bool:
    jax = sys.modules.get("jax")
    is_jaxs = jax and type(dtype).__module__.startswith("jax")
    return bool(jax and is_jaxs and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


_STEPS: dict[str, Any] = {EXPAND: expanded, SCALAR: _scalar, KEY_WORD: _key_word}


def follow(values: Sequence[Any], paths: Sequence[Path]) -> list[Any]:
    """Gives the arrays at the ends of the paths. The arrays that one packed value is computed from
    are split together, as some of them may broadcast."""
    arrays = [values[path[0]] for path in paths]
    splits = [tuple(step for step in path[1:] if step[0] in PACKINGS) for path in paths]
    for halves in {*splits} - {()}:
        places = [place for place, each in enumerate(splits) if each == halves]
        wide = [p for p in places if arrays[p].ndim and arrays[p].shape[-1] != 1]
        widths = [arrays[place].shape[-1] for place in wide]
        if not wide or widths[0] % 2 ** len(halves) or any(n != widths[0] for n in widths):
            shapes = ", ".join(str(tuple(arrays[place].shape)) for place in places)
            raise ValueError(
                f"arrays of shapes {shapes} hold both gate and up, so their last axes must "
                "broadcast to an even length"
            )
        for place, (packing, half) in itertools.product(wide, halves):
            arrays[place] = unpack(arrays[place], packing)[half]
    for place, path in enumerate(paths):
        for kind, *details in path[1:]:
            if kind in _STEPS:
                arrays[place] = _STEPS[kind](arrays[place], *details)
    return arrays
