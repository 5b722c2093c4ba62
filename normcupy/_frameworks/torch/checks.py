"""Checks of a call that goes by a registered operator, whose tensors may be fake or wrapped."""

import itertools
from typing import Any

import torch

from normcupy._base.dtypes import dtype_name
from normcupy._base.layout import Result, Spec
from normcupy._frameworks.torch import storage
from normcupy._ops.base import Arrays, Names, Op
from normcupy._ops.overlap import OverlapCheck


def checked_results(op: Op, given: Arrays, options: Any, wanted: Names) -> dict[str, Result]:
    storage.check_devices(dict(given))
    specs = {name: storage.spec_of(name, tensor) for name, tensor in given.items()}
    return op.fresh_results(specs, options, wanted)


def check_storages(tensors: Arrays) -> None:
    for name, tensor in tensors.items():
        storage.check_storage(name, torch.func.debug_unwrap(tensor))


def check_memory(op: Op, given: Arrays) -> None:
    """Checks that the caller's outputs can be written. Traced tensors have no addresses, so
    overlaps are found from offsets into one storage."""
    from normcupy._frameworks.torch import overlap  # registering is slow

    check_storages({name: given[name] for name in op.outputs if name in given})
    for (other, first), (name, second) in itertools.combinations(given.items(), 2):
        in_place = first is second and other in op.overwritable
        shared = storage.memory_of(first) is storage.memory_of(second)
        if name in op.outputs and shared and not in_place:
            pair = {other: first, name: second}
            specs = {
                key: Spec(
                    tuple(map(int, t.shape)), tuple(map(int, t.stride())), dtype_name(t.dtype)
                )
                for key, t in pair.items()
            }
            OverlapCheck(op, specs).check(
                [int(t.storage_offset()) * t.itemsize for t in pair.values()]
            )
    overlap.record_check(op, given)
