"""The loss for NumPy's and CuPy's arrays, and its step on the tape of `nc.grad`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES
from normcupy._linear_loss import chunks
from normcupy._linear_loss.chunks import Options, Wanted
from normcupy.autodiff._arrays import array_module
from normcupy.autodiff._tape import CONSTANT
from normcupy.autodiff._traced import Traced, has_traced, read, untraced
from normcupy.autodiff._views import Memory, View


def _run(inputs: Sequence[Any], cotangent: Any, options: Options, wanted: Wanted) -> Any:
    xp = array_module(inputs[0])
    with np.errstate(all="ignore"), nullcontext() if xp is np else inputs[0].device:
        return chunks.run(chunks.Framework(xp), inputs, cotangent, options, wanted)


def loss(x: Any, weight: Any, bias: Any, labels: Any, options: Options) -> Any:
    for name, array in (("weight", weight), ("bias", bias), ("labels", labels)):
        if array is not None and array_module(untraced(array)) is not array_module(untraced(x)):
            raise TypeError(f"{name} and x must both be CuPy's or both NumPy's; convert {name}")
    dtype = NUMPY_DTYPES[chunks.product_dtype(x, weight, bias)]
    given = *(each if each.dtype == dtype else each.astype(dtype) for each in (x, weight)), bias
    if not has_traced(given):
        return _run((*given, labels), None, options, chunks.NO_GRADIENTS)[0]

    tape, values = read((*given, labels))
    inputs, nodes = [each.array for each in values], [each.node for each in values[:3]]
    wanted = [node is not CONSTANT for node in nodes]
    made = chunks.made_early(inputs[0], options, wanted)
    result, early = _run(inputs, None, options, made)
    if not any(made):
        inputs = [tape.save(each.array, each.node is CONSTANT) for each in values]

    def back(cotangents: list[Any]) -> list[Any]:
        cotangent = cotangents[0].astype(result.dtype)
        return chunks.backward(
            nodes, early, cotangent, wanted, lambda: _run(inputs, cotangent, options, wanted)[1]
        )

    return Traced(View(Memory(tape, tape.record(nodes, [result], back)[0])))
