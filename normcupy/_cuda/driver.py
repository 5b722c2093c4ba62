"""The CUDA driver: loading it, calling it, and asking it about a device."""

import ctypes
import functools
from typing import Any

from normcupy._cuda.device import PORTABLE_CLUSTER, Device

INSTALL_ADVICE = (
    'in a checkout of normcupy, run `pip install ".[cuda12]"`, or ".[cuda13]" beside a framework '
    "built for CUDA 13. Install only one of the two"
)
_OLDEST_CAPABILITY = 75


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
    """Raises if a cuda-bindings call failed, and gives the value that it returned with its
    status."""
    status, *values = returned
    if status:
        raise RuntimeError(f"the CUDA driver returned {status.name}")
    return values[0] if values else None


def raise_status(status: int) -> None:
    checked((api().CUresult(status),))


@functools.cache
def raw_function(name: str) -> Any:
    """Gives a driver function through ctypes, which costs less than cuda-bindings for a launch."""
    legacy_stream = 1
    address = checked(api().cuGetProcAddress(name.encode(), 12000, legacy_stream))
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


@functools.cache
def device_count() -> int:
    return int(checked(api().cuDeviceGetCount()))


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
        # Data-centre GPUs take clusters of 16 blocks, unless they are partitioned.
        largest_cluster = 16 if capability < 110 and multiprocessors >= 100 else PORTABLE_CLUSTER
        largest_cluster = min(largest_cluster, 1 << (multiprocessors.bit_length() - 1))
    # The clock is in kHz, and each of its cycles has two transfers.
    gigabytes = 2e-6 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Device(
        name,
        capability,
        multiprocessors,
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("L2_CACHE_SIZE"),
        largest_cluster,
        round(gigabytes / multiprocessors, 1),
    )
