"""The CUDA driver: loading it, its errors, contexts, and what it says of a device."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from normcupy._cuda.device import PORTABLE_CLUSTER, Device

INSTALL_ADVICE = (
    'in a checkout of normcupy, run `pip install ".[cuda12]"`, or ".[cuda13]" beside a framework '
    "built for CUDA 13. Install only one of the two"
)
STREAMS_REMEMBERED = 64
_OLDEST_CAPABILITY = 75
_GREEN_CONTEXTS = 12040  # the first version of the driver that has them


@functools.cache
def import_cupy() -> Any:
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise ImportError(f"GPU arrays need CuPy 14 or later: {INSTALL_ADVICE}") from error
        raise ImportError(
            f"CuPy is installed, but importing it raised {type(error).__name__}: {error}\n"
            f"If a library is missing, {INSTALL_ADVICE}"
        ) from error
    if int(cupy.__version__.split(".")[0]) < 14:
        raise ImportError(f"CuPy is {cupy.__version__}; 14 or later is needed: {INSTALL_ADVICE}")
    return cupy


@functools.cache
def api() -> Any:
    import_cupy()
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise ImportError(f"GPU arrays need cuda-bindings ({error}): {INSTALL_ADVICE}") from error
    checked(driver.cuInit(0))
    return driver


def checked(returned: Any) -> Any:
    """The value that a cuda-bindings call returned beside its status."""
    status, *values = returned
    if status:
        raise RuntimeError(f"the CUDA driver returned {status.name}")
    return values[0] if values else None


def raise_status(status: int) -> None:
    checked((api().CUresult(status),))


@functools.cache
def raw_function(name: str) -> Any:
    """A driver function through ctypes, which costs less than cuda-bindings for a launch."""
    legacy_stream = 1
    address = checked(api().cuGetProcAddress(name.encode(), 12000, legacy_stream))
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


@functools.cache
def device_count() -> int:
    return int(checked(api().cuDeviceGetCount()))


@functools.cache
def _primary_context(ordinal: int) -> Any:
    return checked(api().cuDevicePrimaryCtxRetain(checked(api().cuDeviceGet(ordinal))))


def is_current(ordinal: int) -> bool:
    """Whether the device's primary context is, or a green one, which shares its functions."""
    driver = api()
    current = int(checked(driver.cuCtxGetCurrent()))
    if current in (0, int(_primary_context(ordinal))):
        return current != 0
    return bool(_green_context(0)) and int(checked(driver.cuCtxGetDevice())) == ordinal


def start_thread() -> None:
    """Gives a thread that has no context the one device's, as any call of CUDA's runtime would.
    Autograd's thread may never make such a call."""
    if not int(checked(api().cuCtxGetCurrent())):
        checked(api().cuCtxSetCurrent(_primary_context(0)))


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Makes a device current for a while, whichever one is and even if none is."""
    checked(api().cuCtxPushCurrent(_primary_context(ordinal)))
    try:
        yield
    finally:
        checked(api().cuCtxPopCurrent())


def _green_context(stream: int) -> int:
    """0 if it has none. The default stream's is the current one, and there may be none."""
    if checked(api().cuDriverGetVersion()) < _GREEN_CONTEXTS:
        return 0
    status, context = api().cuStreamGetGreenCtx(stream)
    return 0 if status else int(context)


def _partition_size(stream: int) -> int:
    if not (context := _green_context(stream)):
        return 0
    kind = api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    return int(checked(api().cuGreenCtxGetDevResource(context, kind)).sm.smCount)


class PartitionSizes(dict[int, int]):
    """How many multiprocessors each stream is confined to; 0 if it has the whole device.

    Asking takes a tenth of a call, so 0 is remembered. A handle may later come to mean a green
    context's stream: a launch that does not fit then fails, and refreshes its entry.
    """

    def __init__(self, ask: Callable[[int], int]) -> None:
        self._ask = ask

    def refresh(self, stream: int) -> int:
        if len(self) >= STREAMS_REMEMBERED:
            self.clear()
        self.pop(stream, None)
        return self._ask(stream) or self.setdefault(stream, 0)

    __missing__ = refresh


PARTITION_SIZES = PartitionSizes(_partition_size)


@functools.cache
def device_facts(ordinal: int) -> Device:
    driver = api()
    handle = checked(driver.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(which, handle)))

    name = checked(driver.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if capability < _OLDEST_CAPABILITY:
        raise RuntimeError(
            f"{name} has compute capability {capability / 10}; normcupy needs 7.5 or later"
        )
    multiprocessors = attribute("MULTIPROCESSOR_COUNT")
    largest_cluster = 1
    if capability >= 90 and attribute("CLUSTER_LAUNCH"):
        # Data-centre devices take 16, unless they are partitioned.
        largest_cluster = 16 if capability < 110 and multiprocessors >= 100 else PORTABLE_CLUSTER
        largest_cluster = min(largest_cluster, 1 << (multiprocessors.bit_length() - 1))
    return Device(
        name,
        capability,
        multiprocessors,
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("L2_CACHE_SIZE"),
        largest_cluster,
    )
