"""All that a planner may know of a device."""

from typing import NamedTuple

PORTABLE_CLUSTER = 8  # blocks; every device with clusters takes this many
RESIDENT_THREADS = 1024  # every multiprocessor holds this many, at 64 registers each
STATIC_SHARED_BYTES = 48 << 10  # the most that a kernel may declare, on every device


class Device(NamedTuple):
    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    l2_bytes: int
    largest_cluster: int  # 1 where there are no clusters
    bandwidth: float = 25.4  # of its memory, in GB/s for each multiprocessor; this is an H100's

    @property
    def has_fast_memory(self) -> bool:
        """Whether memory outruns the arithmetic of kernels that keep up with an H100's."""
        return self.bandwidth > 1.2 * H100.bandwidth

    def partition(self, multiprocessors: int) -> "Device":
        """Describes a green context's share of the device. It has no clusters, since its
        multiprocessors need not be close enough for one."""
        return self._replace(multiprocessors=multiprocessors, largest_cluster=1)


# What `explain` plans for when the arrays are not on a GPU.
H100 = Device("NVIDIA H100", 90, 132, 227 << 10, 50 << 20, 16)
