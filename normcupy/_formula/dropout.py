"""Dropout's mask, from the counter-based generator Philox4x32-10 (Salmon and others, 2011).

Elements 8n to 8n + 7, in row-major order, share the counter n. Each of its four words serves two of
them: the first takes the word, and the second takes it with its halves swapped. So an element
costs 16 random bits, and yet the rate is met to 31 bits. include/dropout.cuh does the same.
"""

import math
from typing import Any

from normcupy._formula.functions import at_most
from normcupy._formula.graph import ONE, Node, apply, rounded, where
from normcupy._formula.library import Library

_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
GROUP = 8  # This many elements share a counter.
_THRESHOLDS = 2**31
_LARGEST_THRESHOLD = _THRESHOLDS - 128  # float32 holds nothing between this and 2**31.


def high_word(integers: Any) -> Any:
    """Shifts in two steps, since JAX may hold the integers in 32 bits."""
    return (integers >> 16) >> 16


def philox(xp: Library, counter: list[Any], key: list[Any]) -> list[Any]:
    for _ in range(_ROUNDS):
        high0, low0 = xp.multiply_words(counter[0], _MULTIPLIERS[0])
        high1, low1 = xp.multiply_words(counter[2], _MULTIPLIERS[1])
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [xp.as_word(k + xp.as_word(step)) for k, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def _words(xp: Library, integers: Any) -> tuple[Any, Any]:
    return xp.as_word(integers), xp.as_word(high_word(integers))


def add_words(xp: Library, a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    """Adds two integers, each of which is a low and a high word."""
    low = xp.as_word(a[0] + b[0])
    return low, xp.as_word(a[1] + b[1] + (low < a[0]))


def is_kept(xp: Library, index: Any, threshold: Any, *key: Any) -> Any:
    return _is_drawn(xp, _words(xp, index), threshold, *key)


def is_kept_at(xp: Library, index: Any, *given: Any) -> Any:
    """Acts like `is_kept`, at the index plus an offset that is rounded down to a multiple."""
    *draw, low, high, multiple = given
    offset = xp.as_word(low) & xp.as_word(-multiple), xp.as_word(high)
    return _is_drawn(xp, add_words(xp, _words(xp, index), offset), *draw)


def _is_drawn(xp: Library, index: tuple[Any, Any], threshold: Any, *key: Any) -> Any:
    low, high, lane = (index[0] >> 3) | xp.as_word(index[1] << 29), index[1] >> 3, index[0] & 7
    words = philox(xp, [low, high, low * 0, low * 0], [*map(xp.as_word, key)])
    word = sum(each * ((lane >> 1) == place) for place, each in enumerate(words))
    swap = (lane & 1) * 16
    upper, lower = (word >> (16 - swap)) & 0xFFFF, (word >> swap) & 0xFFFF
    return upper * 0x8000 + (lower >> 1) >= xp.as_word(threshold)


def dropout_factor(counter: Node, rate: Node, low: Node, high: Node) -> Node:
    """Gives what dropout multiplies by: 0 or 1 / (1 - rate). `low` and `high` are integers whose
    low 32 bits are the key's two words. A rate outside 0 to 1 gives NaN."""
    # The rate is rounded so that the mask is the same if JAX has made a float32 array of it.
    scaled = at_most(rounded(rate, "float32") * _THRESHOLDS, _LARGEST_THRESHOLD)
    threshold = apply("integer", where(scaled > 0, scaled, 0), detail="int32")
    invalid = where(rate < 0, math.nan, where(rate <= 1, 0, math.nan))
    scale = where(rate < 1, ONE / (ONE - rate), 0) + invalid
    return where(apply("is_kept", counter, threshold, low, high), scale, invalid)
