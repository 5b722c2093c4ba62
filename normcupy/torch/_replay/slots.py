"""Copies tensors into a recording's memory and out of it."""

from collections.abc import Sequence

import torch

from normcupy._frameworks.torch.private import allocator
from normcupy._frameworks.torch.private.replay import storage_at
from normcupy.kernels.utility._copy_bytes import SPANS
from normcupy.torch._replay import cuda
from normcupy.torch._replay.interface import NotReplayable


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Gives a view without the axes that `expand` made, since torch refuses to write to those."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided(
        [size if step else min(size, 1) for size, step in sizes], tensor.stride()
    )


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """Gives the same elements in a tensor that does not keep their memory allocated, so that later
    recordings may use it too."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise NotReplayable("it gives a tensor or a gradient that is sparse or conjugated")
    storage = tensor.untyped_storage()
    same = storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _dense_bytes(tensor: torch.Tensor) -> int | None:
    """Gives the size of the tensor's memory, or None if its elements leave gaps in that."""
    own = _without_repeats(tensor)
    order = sorted(range(own.ndim), key=own.stride, reverse=True)
    return own.nbytes if own.permute(order).is_contiguous() else None


class Slots:
    """Slots are tensors in a recording's memory. They are valid only while its pool is locked, and
    exchange values only with tensors of the same strides."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._own = [*map(_borrowed, tensors)]
        sizes = [*map(_dense_bytes, self._own)]
        self._with_gaps = [place for place, size in enumerate(sizes) if size is None]
        dense = [(place, size) for place, size in enumerate(sizes) if size]
        # torch's own copy of many tensors is several times slower than its memory.
        self._launches = []
        for first in range(0, len(dense), SPANS):
            places, own_sizes = zip(*dense[first : first + SPANS], strict=True)
            addresses = [self._own[place].data_ptr() for place in places]
            self._launches.append((cuda.copier(own_sizes, tensors[0].device), places, addresses))
        self._allocators = [allocator(e.shape, e.stride(), e.dtype, e.device) for e in tensors]

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        for copy, places, addresses in self._launches:
            copy(addresses, [tensors[place].data_ptr() for place in places])
        for place in self._with_gaps:
            _without_repeats(self._own[place]).copy_(_without_repeats(tensors[place]))

    def copy_back(self, place: int, tensor: torch.Tensor) -> None:
        _without_repeats(tensor).copy_(_without_repeats(self._own[place]))

    def copies(self) -> list[torch.Tensor]:
        fresh = [allocate() for allocate in self._allocators]
        for copy, places, addresses in self._launches:
            copy([fresh[place].data_ptr() for place in places], addresses)
        for place in self._with_gaps:
            self.copy_back(place, fresh[place])
        return fresh
