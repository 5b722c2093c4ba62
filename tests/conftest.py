import os
import warnings

# Before JAX starts: several CPU devices to shard over, and no claim on the whole GPU.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Test processes run side by side, so threads within each only get in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("NORMCUPY_VERIFY", "1")
# An earlier test's CUDA graph would spoil a capture during which it was collected.
os.environ.setdefault("TORCH_CUDAGRAPH_GC", "1")

import plans
import pytest
from backends import backend_named, has_gpu
from hypothesis import HealthCheck, Phase, settings

from normcupy._cuda import driver

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # shrinking would compile a kernel at every step
)
settings.load_profile("seeded")

NO_GPU = pytest.mark.no_gpu
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
NUMPY, HOPPER, TURING = (pytest.param(name, marks=NO_GPU) for name in ("numpy", "hopper", "turing"))


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, with no GPU")
    parser.addoption("--as-device", type=int, choices=[75, 80, 89], help="run another GPU's plans")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not has_gpu():
        pytest.exit("--require-gpu was given, but CuPy finds no GPU", returncode=1)
    if capability := config.getoption("--as-device"):
        device, real = plans.DEVICES[capability], driver.device_facts(0)
        pretended = device._replace(
            multiprocessors=min(device.multiprocessors, real.multiprocessors),
            shared_bytes=min(device.shared_bytes, real.shared_bytes),
        )
        driver.device_facts = lambda ordinal: pretended


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=[NUMPY, HOPPER, GPU], scope="session")
def backend(request):
    return backend_named(request.param)


@pytest.fixture(params=[NUMPY, HOPPER, TURING, GPU], scope="session")
def any_backend(request):
    """As `backend`, with a device that has no clusters too."""
    return backend_named(request.param)


@pytest.fixture(params=[NUMPY, GPU], scope="session")
def real_backend(request):
    return backend_named(request.param)


@pytest.fixture(
    params=[pytest.param("cpu", marks=NO_GPU), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    return request.param


@pytest.fixture
def on_device(device):
    import jax

    with jax.default_device(jax.devices(device)[0]):
        yield


@pytest.fixture
def float16_accumulation():
    """With this setting, torch refuses a float32 product of float16 matrices."""
    import torch

    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.fixture
def diffusers():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("diffusers")
