"""The memory that one model's recordings share."""

import contextlib
import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from normcupy.torch._replay import cuda

_MOST_POOLS = 3  # Training may have this many on one stream.


class Memory:
    """This is one private pool of torch's allocator."""

    def __init__(self) -> None:
        self.handle = cuda.new_pool()

    def hold(self, graph: Any) -> None:
        """Keeps a graph, since torch refuses to record in a pool whose graphs have all died."""
        self._graph = graph


class Pool:
    """Recordings that take turns on one stream share a pool.

    In inference nothing stays in it between replays. In training, a forward pass's saved tensors
    stay in `forward` under a lease until autograd frees them. `backward` holds only temporaries.
    """

    def __init__(self) -> None:
        self.forward, self.backward = Memory(), Memory()
        self.leases: dict[object, Any] = {}  # These are keyed by their recordings' names.
        self.sizes: dict[object, int] = {}  # This has the largest input that each block recorded.
        self.is_dropped = self.is_spoilt = False

    def can_record(self) -> bool:
        """Whether torch's allocator knows of all that is leased. It sees nothing of a replay."""
        return all(lease.is_allocated for lease in [*self.leases.values()])


class _Local(threading.local):
    pauses = 0


class Store:
    """A store holds one model's pools. Take its lock to use them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.replayers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_out_of_memory = self._has_warned = False
        self._pools: dict[Hashable, list[Pool]] = defaultdict(list)
        self.local = _Local()

    @contextlib.contextmanager
    def pausing_blocks(self) -> Iterator[None]:
        """Has this thread's blocks run op by op, unless a larger graph takes them in."""
        self.local.pauses += 1
        try:
            yield
        finally:
            self.local.pauses -= 1

    def make_room(self, kind: Hashable, block: object, size: int) -> None:
        """Drops the pools that have only seen smaller inputs. torch cannot join their blocks, so
        they would come to hold the sum of all sizes and not just the largest."""
        for pool in [*self._pools[kind]]:
            if pool.sizes.get(block, size) < size and not pool.leases:
                self.drop(pool)

    def pool_for(self, kind: Hashable) -> Pool | None:
        pools = self._pools[kind]
        found = next(filter(Pool.can_record, pools), None)
        if found is None and len(pools) < _MOST_POOLS:
            pools.append(found := Pool())
        return found

    def drop(self, *dropped: Pool, spoilt: bool = False) -> None:
        """Forgets these pools' recordings, or all recordings if none is named. A spoilt pool cannot
        even record the backward passes that are still to come."""
        for pools in self._pools.values():
            for pool in dropped or pools:
                pool.is_dropped, pool.is_spoilt = True, spoilt
            pools[:] = [pool for pool in pools if not pool.is_dropped]
        for replayer in self.replayers:
            replayer.forget(lambda recording: recording.pool.is_dropped)

    def is_empty(self) -> bool:
        return not any(self._pools.values())

    def warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("normcupy").warning(
                "normcupy runs without a CUDA graph, because %s", reason
            )
