"""A stand-in for CUDA graphs on the CPU, which goes wrong wherever they would.

It notes each op with the addresses of its tensors and the values of its numbers, and a replay runs
just that. What a recording allocates comes from a pool, which gives freed memory to later
recordings as torch's allocator does. Recording leaves only NaNs in that memory, and nothing
changed outside it.
"""

import contextlib
import ctypes
import weakref
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from normcupy.torch._replay import cuda

_SYNCHRONISING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _in(storage, like):
    empty = torch.empty(0, dtype=like.dtype)
    torch._C._set_conj(empty, like.is_conj())
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


class Pool:
    def __init__(self):
        self.free, self.size = defaultdict(list), 0

    def holding(self, tensor):
        """Moves a new tensor into the pool."""
        size = tensor.untyped_storage().nbytes()
        if not size:
            return tensor
        rounded = 1 << size.bit_length()
        if not self.free[rounded]:
            self.free[rounded].append(torch.empty(rounded, dtype=torch.uint8).numpy())
            self.size += rounded
        block = self.free[rounded].pop()
        weakref.finalize(part := block[:size], self.free[rounded].append, block)
        (storage := torch.from_numpy(part).untyped_storage()).copy_(tensor.untyped_storage())
        return _in(storage, tensor)


class Graph(TorchDispatchMode):
    def __init__(self, pool, recorder):
        super().__init__()
        self._pool, self._recorder = pool, recorder
        self._ops, self._own, self._overwritten = [], {}, []

    def _by_address(self, tensor):
        if not cuda_holds(tensor):
            return tensor.clone()
        storage = tensor.untyped_storage()
        at = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), tensor.device, storage.nbytes()
        )
        return _in(at, tensor.detach())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in _SYNCHRONISING and cuda_holds(args[0]):
            raise RuntimeError("operation not permitted when stream is capturing")
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            tensor
            for each in op._schema.arguments
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
            for tensor in _tensors(named.get(each.name))
        ]
        for tensor in written:
            if _address(tensor) not in self._own:
                self._overwritten.append(
                    (tensor.untyped_storage(), tensor.untyped_storage().clone())
                )
        given = {*map(_address, _tensors((args, kwargs)))}
        operands = tree_map_only(torch.Tensor, self._by_address, (args, kwargs))
        made = []

        def pooled(tensor):
            is_new = _address(tensor) not in given and cuda_holds(tensor)
            if is_new:
                tensor = self._pool.holding(tensor)
                if "empty" in op.__name__:  # Ops do run here, so an index must be in range.
                    tensor.untyped_storage().fill_(0)
                self._own[_address(tensor)] = self._by_address(tensor)
            made.append(self._by_address(tensor) if is_new else None)
            return tensor

        result = tree_map_only(torch.Tensor, pooled, op(*args, **kwargs))
        launches = written or any(each is not None for each in made)
        if launches and "empty" not in op.__name__ and torch.Tag.inplace_view not in op.tags:
            self._ops.append((op, operands, made))
        return result

    def undo(self):
        for storage, before in reversed(self._overwritten):
            storage.copy_(before)
        for each in self._own.values():
            each.untyped_storage().fill_(255)
        self._overwritten = self._own = None

    def replay(self):
        self._recorder.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, (args, kwargs), made in self._ops:
                for target, value in zip(made, _tensors(op(*args, **kwargs)), strict=True):
                    if target is not None:
                        target.untyped_storage().copy_(value.untyped_storage())


def cuda_holds(tensor):
    """Whether the tensor would be on the GPU. Dynamo passes floats as tensors on the host."""
    return not (tensor.ndim == 0 and tensor.dtype == torch.float64)


def _copier(sizes, device):
    def copy(targets, sources):
        for run in zip(targets, sources, sizes, strict=True):
            ctypes.memmove(*run)

    return copy


class Recorder:
    """Counts recordings and replays. On a GPU it only counts, and the graphs are real."""

    def __init__(self):
        self.replays = self.recordings = 0
        self.alive, self.pools = weakref.WeakSet(), weakref.WeakSet()
        self.error = None  # The next recording raises this when it has run.

    def _failing(self, function):
        def call():
            result = function()
            if self.error is not None:
                error, self.error = self.error, None
                raise error
            return result

        return call

    def _new_pool(self):
        self.pools.add(pool := Pool())
        return pool

    def _record(self, function, device, pool):
        graph, state = Graph(pool, self), torch.get_rng_state()
        try:
            with graph:
                result = self._failing(function)()
        finally:
            graph.undo()
            torch.set_rng_state(state)
        self.recordings += 1
        self.alive.add(graph)
        return result, graph

    def _counting(self, record):
        recorder = self

        class Counted:
            def __init__(self, graph):
                self._graph = graph

            def replay(self):
                recorder.replays += 1
                self._graph.replay()

        def counted(function, device, pool):
            result, graph = record(self._failing(function), device, pool)
            self.recordings += 1
            self.alive.add(graph := Counted(graph))
            return result, graph

        return counted

    @contextlib.contextmanager
    def installed(self, device):
        replacements = {"record": self._counting(cuda.record)}
        if device == "cpu":
            replacements = {
                "DEVICE_TYPE": "cpu",
                "is_available": lambda: True,
                "stream_of": lambda device: 0,
                "generator_of": lambda device: torch.default_generator,
                "total_memory": lambda device: np.inf,
                "has_room_for_activations": lambda device: True,
                "free_cached_memory": lambda device: None,
                "copier": _copier,
                "new_pool": self._new_pool,
                "record": self._record,
            }
        with mock.patch.multiple(cuda, **replacements):
            yield self
