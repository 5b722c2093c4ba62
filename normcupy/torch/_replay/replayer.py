"""Runs one graph's calls. It replays a call if it can, and records one that has repeated."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from normcupy._frameworks.torch import private
from normcupy._frameworks.torch.private.capture import is_in_backward, is_in_custom_function
from normcupy.torch._replay import REPLAYED, callers, cuda
from normcupy.torch._replay.interface import Interface, NotReplayable
from normcupy.torch._replay.pools import Store
from normcupy.torch._replay.recording import Inference, Run
from normcupy.torch._replay.training import Training, settings
from normcupy.torch._rewrite.graph.calls import name_of

_MOST_SHAPES = 32  # One graph has recordings for this many sets of shapes.
_MOST_PER_SHAPE = 256  # Each of those has this many, for the weights of different layers.
_MOST_PER_CALL = 32  # A call needs one for each of its forward passes that wait at once.
_IDLE_CALLS = 10_000  # A recording that has been unused for this long gives up its place.
_MOST_SEEN = 8192
_FEWEST_CALLS = 4  # With fewer ops, the copies and the graph's launch save nothing.
_BYTES_PER_CALL = 4 << 20  # Copying more than this for each op costs more than a replay saves.

_FREE = ("getitem", "getattr", "size")

_NEW = (
    "its inputs' shapes have not repeated enough. If they vary, pad them to a few lengths, as a "
    "collator's pad_to_multiple_of=64 does."
)
_CHECKPOINTED = "it runs under a checkpoint, or under other hooks on saved tensors."
_WATCHED = "a dispatch mode, anomaly detection or another CUDA graph's capture is active."
_SHARED = "it updates an input in place, which shares its memory with another."
_LARGE = "its tensors are so large that copying them would cost more than a replay saves."
_THREADS = "other threads are running models. It is recorded once they have paused for a second."
_NO_ROOM = (
    "the GPU has too little memory to spare. Try a smaller batch. If this process has run a larger "
    "job before, call torch.cuda.reset_peak_memory_stats() first."
)
_PENDING = "too many of its forward passes are waiting for their backward passes."
_Recording = Inference | Training


def frozen(value: Any) -> Hashable:
    """Gives a key for a number or a host tensor, which tells -0.0 from 0.0."""
    if type(value) is int:
        return value
    return repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def _modes() -> tuple[bool, ...]:
    casts = map(torch.is_autocast_enabled, ("cpu", "cuda"))
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *casts


def _bytes(values: Sequence[Any]) -> int:
    return sum(each.nbytes for each in values if isinstance(each, torch.Tensor))


def _calls_in(run: Any) -> int:
    """Counts the ops of a graph, given its module's `forward`."""
    nodes = run.__self__.graph.nodes
    return sum(node.op.startswith("call") and name_of(node) not in _FREE for node in nodes)


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Table(dict[Hashable, Any]):
    """A table holds a bounded number of entries, and knows when each was last used."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, dict[Hashable, int]()

    def admits(self, key: Hashable, now: int) -> bool:
        """Whether the key may be added. An entry in use stays, or it would be recorded anew."""
        if key not in self and len(self) >= self.limit:
            if now - self.used[oldest := min(self, key=self.used.__getitem__)] < _IDLE_CALLS:
                return False
            self.remove(oldest)
        return True

    def remove(self, key: Hashable) -> None:
        del self[key], self.used[key]


class Replayer:
    """A replayer is called as its graph is. `status` says how the latest call ran."""

    def __init__(
        self, run: Run, interface: Interface, store: Store, is_outline: bool = False
    ) -> None:
        """An outline's ops stand for whole blocks, so it is always worth replaying."""
        calls = math.inf if is_outline else _calls_in(run)
        self.run, self.interface, self.store = run, interface, store
        self.status, self._most_bytes = _NEW, calls * _BYTES_PER_CALL
        self._obstacle: str | None = None
        if calls < _FEWEST_CALLS:
            self._obstacle = "it launches too few kernels for a graph to save time."
        # By shapes and then by addresses, this lists the recordings of a call.
        self._shapes = _Table(_MOST_SHAPES)
        self._seen: Counter[Hashable] = Counter()
        self._too_large: set[Hashable] = set()
        self._clock = self._rejections = 0
        self._keys: weakref.WeakKeyDictionary[_Recording, Hashable] = weakref.WeakKeyDictionary()
        store.replayers.add(self)

    def _shares_written_memory(self, inputs: Sequence[Any]) -> bool:
        """Whether a copy of an input could miss an update of it that is made through another."""
        written, copied, in_place = (
            self.interface.written,
            self.interface.copied,
            self.interface.in_place,
        )
        targets = {_memory_of(inputs[place]) for place in written}
        places = copied + (in_place if any(each in copied for each in written) else written)
        shared = [
            each for each in (_memory_of(inputs[place]) for place in places) if each in targets
        ]
        return len({*shared}) < len(shared)

    def _why_not_now(self, inputs: Sequence[Any]) -> str | None:
        if private.saved_tensor_hooks() or is_in_custom_function() or is_in_backward():
            return _CHECKPOINTED
        if private.has_mode() or torch.is_anomaly_enabled():
            return _WATCHED
        return _SHARED if self.interface.written and self._shares_written_memory(inputs) else None

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return self.run(*inputs) if self.store.local.pauses else self.keyed((), inputs)

    def keyed(self, also: Hashable, inputs: Sequence[Any]) -> Sequence[Any]:
        """Runs the graph. `also` stands for anything more that its ops read where it lies."""
        interface, store = self.interface, self.store
        stream = cuda.stream_of(interface.device)
        if reason := self._obstacle or self._why_not_now(inputs) or (stream is None and _WATCHED):
            self.status = reason
            return self.run(*inputs)
        shapes = (
            stream,
            _modes(),
            settings(interface.device.type),
            *[(inputs[place].shape, inputs[place].stride()) for place in interface.symbolic],
        )
        addresses = (
            also,
            *[inputs[place].data_ptr() for place in interface.in_place],
            *[frozen(inputs[place]) for place in interface.on_host],
        )
        callers.note_call()
        with store.lock:
            self._clock += 1
            if not (recording := self._find(shapes, addresses)):
                with cuda.recording:
                    recording = self._record(shapes, addresses, inputs)
            if recording:
                self.status = REPLAYED
                self._shapes.used[shapes] = self._shapes[shapes].used[addresses] = self._clock
                return recording.replay(inputs)
        return self._run_and_measure(shapes, inputs)

    def _find(self, shapes: Hashable, addresses: Hashable) -> _Recording | None:
        for recording in self._shapes.get(shapes, {}).get(addresses, ()):
            if recording.is_free():
                return recording
        return None

    def _run_and_measure(self, shapes: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            results = self.run(*inputs)
        except torch.OutOfMemoryError as error:
            if self.interface.written or self.store.is_empty():
                raise
            with self.store.lock:
                self.failed(error)
            results = self.run(*inputs)
        if _modes() != shapes[1]:
            self._obstacle = "it leaves gradients or autocast switched."
        copied = [inputs[place] for place in self.interface.copied]
        if _bytes([*copied, *results]) > self._most_bytes:
            self._too_large.add(shapes)
        return results

    def _why_wait(self, shapes: Hashable, addresses: Hashable) -> str | None:
        if len(self._seen) + len(self._too_large) >= _MOST_SEEN:
            self._seen.clear()
            self._too_large.clear()
        self._seen[shapes, addresses] += 1
        if shapes in self._too_large:
            return _LARGE
        if self.store.is_out_of_memory:
            return _NO_ROOM
        # Among many lengths some repeat by chance, so each new shape must repeat more often.
        needed = 2 if shapes in self._shapes else 2 + len(self._shapes) // 8
        if self._seen[shapes, addresses] < needed or not self._shapes.admits(shapes, self._clock):
            return _NEW
        if shapes in self._shapes and not self._shapes[shapes].admits(addresses, self._clock):
            return "its weights keep moving, or a number that it is given keeps changing."
        if len(self._shapes.get(shapes, {}).get(addresses, ())) >= _MOST_PER_CALL:
            return _PENDING
        return None if callers.are_others_idle() else _THREADS

    def _record(self, shapes: Any, addresses: Hashable, inputs: Sequence[Any]) -> _Recording | None:
        """Records the call if it is time to, or else says why not in `status`."""
        interface, store = self.interface, self.store
        copied, device = [inputs[place] for place in interface.copied], interface.device
        kind, size = (device, shapes[0], interface.needs_backward), _bytes(copied)
        # A block's first weight stands for it, since its shapes may have several graphs.
        block = inputs[interface.in_place[0]].data_ptr() if interface.in_place else id(self)
        reason = self._why_wait(shapes, addresses)
        # A larger training step needs the pool's memory even before it is recorded. One that never
        # will be must not have the others recorded again and again.
        if not reason or (interface.needs_backward and reason is _NEW):
            store.make_room(kind, block, size)
        if reason or not (pool := store.pool_for(kind)):
            self.status = reason or _PENDING
            return None
        if interface.needs_backward and not pool.sizes:
            if not cuda.has_room_for_activations(device):
                self.status, self._seen[shapes, addresses] = _NO_ROOM, -_MOST_SHAPES
                return None
            cuda.free_cached_memory(device)  # The activations now go to the pool.
        try:
            if interface.needs_backward:
                if any(inputs[p].is_inference() for p in interface.copied + interface.in_place):
                    raise NotReplayable("it is given a tensor that was made in inference mode")
                recording: _Recording = Training(self, inputs, pool)
            else:
                recording = Inference(self.run, interface, inputs, pool)
        except BaseException as error:
            self.failed(error)
            return None
        pool.sizes[block] = max(size, pool.sizes.get(block, 0))
        table = self._shapes.setdefault(shapes, _Table(_MOST_PER_SHAPE))
        table.setdefault(addresses, []).append(recording)
        self._keys[recording] = shapes, addresses
        return recording

    def failed(self, error: BaseException) -> None:
        """Frees the pools, which the failure may have left in any state. It raises an interrupt
        again, and after an error it gives up recording."""
        self.store.drop(spoilt=True)
        if not isinstance(error, Exception):
            raise error
        error.__traceback__ = None  # Its frames hold the memory that is to be freed.
        if isinstance(error, NotReplayable):
            self.status = self._obstacle = f"{error}."
            return
        if isinstance(error, torch.OutOfMemoryError):
            self.status, self.store.is_out_of_memory = _NO_ROOM, True
        else:
            line = str(error.__context__ or error).strip().partition("\n")[0].rstrip(".")
            self.status = self._obstacle = f"recording it raised {type(error).__name__}: {line}."
        self.store.warn(self.status)

    def reject(self, recording: Training) -> None:
        """Drops a recording that could not serve its backward pass. The more often that happens,
        the longer the next one waits."""
        with self.store.lock:
            if key := self._keys.pop(recording, None):
                self._rejections += 1
                self._seen[key] = 2 - self._rejections
                self.forget(lambda each: each is recording)

    def forget(self, is_dropped: Callable[[_Recording], bool]) -> None:
        for shapes, table in [*self._shapes.items()]:
            for addresses, recordings in [*table.items()]:
                recordings[:] = [each for each in recordings if not is_dropped(each)]
                if not recordings:
                    table.remove(addresses)
            if not table:
                self._shapes.remove(shapes)
