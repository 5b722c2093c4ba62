"""A call that mixes frameworks orders their streams in both directions."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from backends import Producer

import normcupy as nc
from normcupy._cuda import context, driver, streams
from normcupy._frameworks import registry
from normcupy._frameworks.base import Adapter
from normcupy._frameworks.dlpack import views

SHAPE = (4, 256)
SPIN = 200_000_000  # cycles


class Torch:
    """A framework that works on a stream of its own."""

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def current(self):
        return torch.cuda.stream(self.stream)

    def spin(self):
        with torch.cuda.stream(self.stream):
            torch.cuda._sleep(SPIN)

    def full(self, value):
        with torch.cuda.stream(self.stream):
            return torch.full(SHAPE, value, device="cuda")

    def fill(self, array, value):
        with torch.cuda.stream(self.stream):
            array.fill_(value)

    def copy(self, array):
        with torch.cuda.stream(self.stream):
            return array + 0

    def delayed(self, value):
        """An array whose readers must wait a long time."""
        array = self.full(0.0)
        self.spin()
        self.fill(array, value)
        return array


class Cupy(Torch):
    def current(self):
        return sys.modules["cupy"].cuda.Stream.from_external(self.stream)

    def full(self, value):
        return sys.modules["cupy"].full(SHAPE, value, "float32")

    def fill(self, array, value):
        array += value - array  # a kernel, whatever the value

    def copy(self, array):
        return array + 0


class Unknown(Torch):
    """It shows its stream to nobody."""

    def current(self):
        return contextlib.nullcontext()

    def full(self, value):
        stream = self.stream

        class OnItsStream(Producer):
            def __dlpack__(self, **request):
                with torch.cuda.stream(stream):
                    return super().__dlpack__(**request)

        return OnItsStream(super().full(value))

    def fill(self, array, value):
        super().fill(array.array, value)

    def copy(self, array):
        return super().copy(array.array)


class Interface(Unknown):
    """It has only `__cuda_array_interface__`, which names its stream."""

    def full(self, value):
        array = Torch.full(self, value)
        interface = array.__cuda_array_interface__ | {
            "version": 3,
            "stream": self.stream.cuda_stream,
        }
        return SimpleNamespace(__cuda_array_interface__=interface, array=array)


class Jax(Torch):
    def current(self):
        return jax.default_device(jax.devices("cuda")[0])

    def full(self, value):
        return jnp.full(SHAPE, value, "float32")

    def delayed(self, value):
        self.source = super().full(value)
        self.spin()
        with torch.cuda.stream(self.stream):
            return jnp.from_dlpack(self.source) + 0


@pytest.fixture
def frameworks():
    pytest.importorskip("cupy")
    each = {"torch": Torch(), "cupy": Cupy(), "jax": Jax(), "unknown": Unknown()}
    each["interface"] = Interface()
    with contextlib.ExitStack() as stack:
        for framework in each.values():
            stack.enter_context(framework.current())
        yield each
        torch.cuda.synchronize()


def pairs(workers, lenders):
    both = [(w, each) for w in workers.split() for each in lenders.split() if w != each]
    return pytest.mark.parametrize(("worker", "lender"), both)


def assert_all(array, value):
    torch.cuda.synchronize()
    found = (
        array.get() if hasattr(array, "get") else array.cpu() if torch.is_tensor(array) else array
    )
    np.testing.assert_allclose(np.asarray(found), value, rtol=1e-5)


def plain(x, weight, out=None):
    return nc.rms_norm(x, weight, eps=0, out=out)


fused = nc.fuse(lambda x, weight: nc.rms_norm(x, eps=0.0) * weight)
# Only the second round is a race: in the first, loading kernels waits for the GPU.
ROUNDS = range(2)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [plain, fused], ids=["plain", "fused"])
@pairs("torch cupy jax", "torch cupy unknown interface")
def test_a_weight_may_be_overwritten_after_the_call(frameworks, worker, lender, call):
    worker, lender = frameworks[worker], frameworks[lender]
    for _ in ROUNDS:
        weight = lender.full(1.0)
        y = call(worker.delayed(3.0), weight)
        lender.fill(weight, 9.0)
        assert_all(y, 1)


@pytest.mark.gpu
@pairs("torch cupy jax", "torch cupy jax unknown")
def test_a_temporary_weight_is_not_reused_too_soon(frameworks, worker, lender):
    worker, lender = frameworks[worker], frameworks[lender]
    for _ in ROUNDS:
        y = plain(worker.delayed(3.0), lender.full(1.0))
        later = [lender.full(9.0) for _ in range(8)]
        assert_all(y, 1)
        del later


@pytest.mark.gpu
@pairs("torch cupy", "torch cupy unknown")
def test_an_out_may_be_read_after_the_call(frameworks, worker, lender):
    worker, lender = frameworks[worker], frameworks[lender]
    for _ in ROUNDS:
        out = lender.full(9.0)
        plain(worker.delayed(3.0), None, out)
        copy, has_waited = lender.copy(out), worker.stream.query()
        assert_all(copy, 1)
    assert not has_waited


@pytest.mark.gpu
@pairs("torch cupy jax", "torch cupy jax unknown")
def test_the_work_waits_for_a_slow_weight(frameworks, worker, lender):
    worker, lender = frameworks[worker], frameworks[lender]
    for value in (2.0, 5.0):
        assert_all(plain(worker.full(3.0), lender.delayed(value)), value)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [plain, fused], ids=["plain", "fused"])
def test_an_unknown_x_may_be_overwritten_after_the_call(frameworks, call):
    for _ in ROUNDS:
        x = frameworks["unknown"].full(3.0)
        y = call(x, frameworks["cupy"].delayed(1.0))
        frameworks["unknown"].fill(x, -3.0)
        assert_all(y, 1)


@pytest.mark.gpu
@pairs("torch cupy", "torch cupy")
def test_a_mixed_call_can_be_captured(frameworks, worker, lender):
    worker, lender = frameworks[worker], frameworks[lender]
    x, weight, out = worker.full(3.0), lender.full(1.0), lender.full(9.0)
    plain(x, weight, out)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(worker.stream):
        graph.capture_begin(capture_error_mode="thread_local")
    try:
        plain(x, weight, out)
    finally:
        with torch.cuda.stream(worker.stream):
            graph.capture_end()
    lender.fill(weight, 2.0)
    torch.cuda.synchronize()
    graph.replay()
    assert_all(out, 2)


PER_THREAD = """
import cupy, torch, normcupy as nc

class Producer:
    def __dlpack__(self, **request):
        return weight.__dlpack__(**request)
    def __dlpack_device__(self):
        return weight.__dlpack_device__()

x = cupy.full((4, 256), 3, "float32")
with torch.cuda.stream(torch.cuda.Stream()):
    weight = torch.zeros(256, device="cuda")
    for value, given in enumerate([weight, Producer()] * 2, 1):
        torch.cuda._sleep(100_000_000)
        weight.fill_(value)
        y = nc.rms_norm(x, given, eps=0)
        weight.fill_(9)
        assert abs(y.get() - value).max() < 1e-5
    assert abs(nc.rms_norm(weight, x[0], eps=0).cpu() - 3).max() < 1e-5
"""


@pytest.mark.gpu
def test_cupys_per_thread_default_stream():
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    subprocess.run([sys.executable, "-c", PER_THREAD], env=environment, check=True)


@pytest.mark.parametrize("kind", ["torch", "jax", "nc"])
def test_a_backward_pass_reads_the_weight_that_the_forward_pass_did(device, kind):
    x = np.array([[1, -1] * 4], "float32")
    cotangent, expected = np.ones_like(x), np.full_like(x, 2)
    xp = np if device == "cpu" else __import__("cupy")
    weight = xp.full(8, 2, "float32") if kind == "torch" else torch.full((8,), 2.0, device=device)
    if kind == "torch":
        leaf = torch.tensor(x, device=device, requires_grad=True)
        y = plain(leaf, weight)
        weight[...] = 9
        found = torch.autograd.grad(y.sum(), leaf)[0].cpu()
    elif kind == "jax":
        with jax.default_device(jax.devices(device)[0]):
            y, back = jax.vjp(lambda x: plain(x, weight), jnp.asarray(x))
            weight[...] = 9
            (found,) = back(jnp.asarray(cotangent))
    else:
        y, back = nc.vjp(lambda x: plain(x, weight), xp.asarray(x))
        weight[...] = 9
        (found,) = back(xp.asarray(cotangent))
        found = found if device == "cpu" else found.get()
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5)


@pytest.fixture
def waits(monkeypatch):
    """A mock driver's waits, as (who waits, for which stream). Streams from 100 are captured."""
    found, recorded = [], {}
    api = mock.Mock(cuEventCreate=lambda _: (0, object()), cuEventDestroy=lambda _: (0,))
    api.cuStreamIsCapturing = lambda stream: (0, stream >= 100)
    api.cuDriverGetVersion.return_value = 0, 13000
    api.cuEventRecord = lambda event, stream: (recorded.update({event: stream}),)
    api.cuStreamWaitEvent = api.cuCtxWaitEvent = lambda who, event, *_: (
        found.append((who, recorded[event])),
    )
    api.cuEventSynchronize = lambda event: (found.append(("host", recorded[event])),)
    monkeypatch.setattr(driver, "api", lambda: api)
    monkeypatch.setattr(context, "is_current", lambda _: True)
    monkeypatch.setattr(context, "primary_context", lambda _: "all")
    return found


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("worker", "lender", "expected"),
    [
        (7, 8, [(7, 8), (8, 7)]),
        (2, 0, [(2, 1), (1, 2)]),
        (0, 1, []),
        (100, 0, []),
        (7, 100, [(7, 100), (100, 7)]),
        (100, 101, [(100, 101), (101, 100)]),
    ],
)
def test_known_streams_wait_for_each_other_unless_only_the_work_is_captured(
    waits, worker, lender, expected
):
    streams.borrow(0, worker, lender)
    streams.hand_back(0, worker, lender)
    assert waits == expected


@pytest.mark.no_gpu
def test_for_an_unknown_stream_all_wait(waits):
    streams.hand_back(0, 100, None)
    streams.hand_back(0, 7, None)
    driver.api().cuDriverGetVersion.return_value = 0, 12040
    streams.hand_back(0, 8, None)
    assert waits == [("all", 7), ("host", 8)]


@pytest.mark.no_gpu
def test_every_lender_waits_once_the_work_is_queued(waits, monkeypatch):
    view = SimpleNamespace(device=SimpleNamespace(id=0))

    class OnStream(Adapter):
        def __init__(self, stream):
            self.stream, self.array = stream, type("Array", (), {})()
            registry.register(type(self.array), self)

        def call(self, op, *_):
            waits.append("work")
            return [view] * len(op.outputs)

        def to_foreign(self, name, array, writing):
            return view

        def current_stream(self, ordinal):
            return self.stream

    x, weight, bias, out = (OnStream(stream).array for stream in (7, 8, None, 9))
    nc.layer_norm(x, weight, bias, out=out)
    assert waits == ["work", (8, 7), ("all", 7), (9, 7)]


@pytest.mark.no_gpu
def test_what_a_producer_is_asked_to_wait_for(waits):
    asked = []
    producer = SimpleNamespace(
        __dlpack__=lambda stream: asked.append(stream) or np.ones(1).__dlpack__()
    )
    views._Export(producer, (2, 0)).__dlpack__(stream=streams.PER_THREAD)
    views._Export(producer, (2, 0), stream=8).__dlpack__(stream=streams.PER_THREAD)
    assert (asked, waits) == ([1, -1], [(2, 8)])
