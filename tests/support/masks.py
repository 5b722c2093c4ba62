"""Dropout's mask as docs/api.md defines it, in Python's own integers."""

import math

import numpy as np


def philox(counter, key):
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def oracle_mask(shape, rate, key, start=0):
    """The factor of each element, from the row-major index `start` on, which is a multiple of 8."""
    count, draws = math.prod(shape), []
    for group in range(start // 8, (start + count + 7) // 8):
        for word in philox([group % 2**32, group >> 32, 0, 0], [key % 2**32, (key >> 32) % 2**32]):
            draws += [word, word % 2**16 * 2**16 + word // 2**16]
    kept = np.array(draws[:count]) // 2 >= int(float(np.float32(rate)) * 2**31)
    return (kept / (1 - rate)).reshape(shape)
