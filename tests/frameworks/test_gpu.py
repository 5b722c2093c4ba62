"""What only a real GPU can show: streams, graphs, huge arrays, memory and the compiler's cache."""

import contextlib
import gc
import os
import subprocess
import sys

import numpy as np
import oracle
import pytest
import torch
from backends import Producer, needs_gigabytes
from checks import as_double, assert_close
from masks import oracle_mask

import normcupy as nc
from normcupy._cuda import compile, driver
from normcupy._frameworks.cache import _KEYS_KEPT
from normcupy.compat import flashinfer

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def chain(x):
    """Every family, and the cooperative tier. x is (2, 128, 96, 96)."""
    image = nc.group_norm(x.swapaxes(1, 3), 32, channel_axis=-1, activation="silu")
    return nc.swiglu(nc.group_norm(nc.rms_norm(image), 1))


def image(seed):
    return torch.randn(
        2, 128, 96, 96, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)
    )


def test_a_torch_graph_captured_on_another_stream_sees_new_input():
    x = image(0).requires_grad_()

    def step():
        leaf = x.detach().requires_grad_()
        return (y := chain(leaf)), *torch.autograd.grad(y, leaf, y)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for seed in (1, 2):
        x.data.copy_(image(seed))
        graph.replay()
        assert all(map(torch.equal, captured, step()))


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("pool", ["MemoryPool", "MemoryAsyncPool"])
def test_a_cupy_graph_keeps_its_scratch(cupy, pool):
    x = cupy.asarray(image(0).cpu().numpy())
    out = nc.group_norm(x, 1)
    assert nc.explain(nc.group_norm, x, 1).scratch_bytes
    cupy.cuda.Device().synchronize()
    allocator = cupy.cuda.using_allocator(getattr(cupy.cuda, pool)().malloc)
    with allocator, cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(2):
            nc.group_norm(x, 1, out=out)
        graph = stream.end_capture()
        bystanders = [cupy.full(size, 7, "uint8") for size in (256, 4096, 8192) * 8]
        for _ in range(3):
            x[...] = x * x / 2
            graph.launch()
            assert cupy.array_equal(out, nc.group_norm(x, 1))
        assert all((each == 7).all() for each in bystanders)
        del bystanders
        stream.synchronize()


def test_a_cupy_graphs_scratch_goes_with_it(cupy):
    x = cupy.ones((8, 64, 128, 129), "float16")[..., :128]  # cropped, so it is copied
    out = nc.group_norm(x, 32)
    assert nc.explain(nc.group_norm, x, 32).scratch_bytes >= x.nbytes
    api, held = driver.api(), []
    reserved = api.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(50):
            stream.begin_capture()
            nc.group_norm(x, 32, out=out)
            stream.end_capture().launch()
            stream.synchronize()
            by_graphs = int(driver.checked(api.cuDeviceGetGraphMemAttribute(0, reserved)))
            held.append(by_graphs + cupy.get_default_memory_pool().used_bytes())
    assert held[-1] <= held[0]


@pytest.fixture(params=[8, 32])
def green(request):
    """A context with so many multiprocessors, and a stream of it."""
    api, checked = driver.api(), driver.checked
    whole = checked(api.cuDeviceGetDevResource(0, api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    if whole.sm.smCount < 2 * request.param:
        pytest.skip("the device is too small to split")
    share = checked(api.cuDevSmResourceSplitByCount(1, whole, 0, request.param))
    flags = api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = checked(
        api.cuGreenCtxCreate(checked(api.cuDevResourceGenerateDesc(share, 1)), 0, flags)
    )
    stream = checked(
        api.cuGreenCtxStreamCreate(context, api.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    )
    yield checked(api.cuCtxFromGreenCtx(context)), torch.cuda.ExternalStream(int(stream))
    checked(api.cuStreamSynchronize(stream))  # torch's allocator remembers it, so it must stay


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("layer_norm", (40, 200_000), {}),
        ("group_norm", (2, 64, 96, 96), {"num_groups": 8}),
        ("group_norm", (1, 256, 256, 96), {"num_groups": 32, "channel_axis": -1}),
    ],
)
def test_a_stream_with_part_of_the_device(green, name, shape, options):
    x, dy = torch.randn(2, *shape, device="cuda", dtype=torch.float16)
    leaf = x.double().requires_grad_()
    expected = oracle.evaluate(name, {"x": leaf}, options)[0]
    expected = expected, *torch.autograd.grad(expected, leaf, dy.double())

    def step():
        y = getattr(nc, name)(leaf := x.detach().requires_grad_(), **options)
        return y, *torch.autograd.grad(y, leaf, dy)

    @contextlib.contextmanager
    def default_stream_is_green():  # its handle is the same as before
        driver.checked(driver.api().cuCtxPushCurrent(green[0]))
        with torch.autograd.set_multithreading_enabled(False):
            yield
        driver.checked(driver.api().cuCtxSynchronize())
        driver.checked(driver.api().cuCtxPopCurrent())

    ways = contextlib.nullcontext, lambda: torch.cuda.stream(green[1]), default_stream_is_green
    for way in ways * 2:
        torch.cuda.synchronize()
        with way():
            found = step()
        green[1].synchronize()
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(1, 96, 512, 512), (2, 160, 16, 16), (1, 32, 700, 700)])
def test_an_odd_number_of_channels_to_a_group(shape, dtype):
    x = torch.randn(shape, device="cuda").half().contiguous(memory_format=torch.channels_last)
    weight = torch.randn(shape[1], device="cuda", dtype=dtype)
    expected = oracle.group_norm(x.double(), weight.double(), num_groups=32)[0]
    assert_close(nc.group_norm(x, 32, weight), expected)


IN_A_NEW_THREAD = """
import concurrent.futures, cupy, normcupy as nc
x = cupy.arange(2 * 128 * 96 * 96, dtype="float32").reshape(2, 128, 96, 96)
out, expected = cupy.zeros_like(x), nc.group_norm(x, 1)
cupy.cuda.Device().synchronize()
concurrent.futures.ThreadPoolExecutor().submit(nc.group_norm, x, 1, out=out).result()
cupy.cuda.Device().synchronize()
assert cupy.array_equal(out, expected)
"""


@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_a_new_threads_first_cuda_call_may_be_ours(per_thread):
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread}
    subprocess.run([sys.executable, "-c", IN_A_NEW_THREAD], env=environment, check=True)


def test_reduce_overhead_mode():
    compiled = torch.compile(chain, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        assert torch.equal(compiled(image(seed)), chain(image(seed)))


@pytest.mark.parametrize("kind", ["torch", "cupy", "dlpack"])
def test_work_follows_a_slow_producer_on_a_side_stream(cupy, kind):
    x, expected, side = torch.zeros_like(image(0)), chain(image(1)), torch.cuda.Stream()
    source, view = image(1), cupy.from_dlpack(x)
    nc.rms_norm(source)  # loading a new kernel would wait for the GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.copy_(source)
        if kind == "dlpack":  # CuPy works on a stream of its own
            with cupy.cuda.Stream(non_blocking=True):
                found, expected = nc.rms_norm(Producer(x)), nc.rms_norm(source)
        else:
            with cupy.cuda.Stream.from_external(side):
                found = chain(x if kind == "torch" else view)
        assert not side.query(), "the call waited for the stream"
    torch.cuda.synchronize()
    assert torch.equal(torch.from_dlpack(found), expected)


def test_cooperative_launches_on_many_streams_at_once():
    x, streams = (
        torch.randn(1, 128, 512, 512, device="cuda"),
        [torch.cuda.Stream() for _ in range(6)],
    )
    expected, found = nc.group_norm(x, 4), []
    torch.cuda.synchronize()
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            found.append(nc.group_norm(x, 4))
    torch.cuda.synchronize()
    assert all(torch.equal(each, expected) for each in found)


@pytest.mark.parametrize("rows", [4, 4096])
def test_a_dependent_chain_is_as_when_serialised(rows):
    def run(enable_pdl):
        x, residual = torch.randn(
            2, rows, 4096, device="cuda", generator=torch.Generator("cuda").manual_seed(0)
        )
        weight, graph = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
        # In the default mode, a call from one of JAX's threads would end the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(50):
                flashinfer.fused_add_rmsnorm(x, residual, weight, enable_pdl=enable_pdl)
                flashinfer.gemma_rmsnorm(x[-1], residual[0] * 0, out=weight, enable_pdl=enable_pdl)
        graph.replay()
        return x

    assert torch.equal(run(True), run(False))


def test_dependent_launch_is_real_and_follows_the_variable(monkeypatch):
    x, api = torch.ones(5, 24, device="cuda"), driver.api()
    for asked, variable, expected in [
        (None, "1", 1),
        (None, "0", 0),
        (False, "1", 0),
        (True, "1", 1),
    ]:
        monkeypatch.setenv("NORMCUPY_PDL", variable)
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(2):
                flashinfer.rmsnorm(x, None, out=x, enable_pdl=asked)
        edges_of = getattr(api, "cuGraphGetEdges_v2", api.cuGraphGetEdges)
        _, _, _, (edge,), _ = edges_of(graph.raw_cuda_graph(), 1)
        assert edge.type == expected * (driver.device_facts(0).capability >= 90)


def assert_last_rows(name, x, y, dx, dy, **options):
    leaf = as_double(x[-2:].detach().cpu().numpy()).requires_grad_()
    expected = oracle.evaluate(name, {"x": leaf}, options)[0]
    assert_close(y[-2:].detach().cpu().numpy(), expected)
    assert_close(
        dx[-2:].cpu().numpy(), torch.autograd.grad(expected, leaf, dy[-2:].cpu().double())[0]
    )


def test_more_than_two_to_the_31_elements(cupy):
    needs_gigabytes(24)
    buffer = torch.randn(4_194_305 * 512 + (1 << 20), device="cuda", dtype=torch.float16)
    rows, images = (
        buffer[: 4_194_305 * 512].view(-1, 512),
        buffer[: 65_537 << 15].view(-1, 32, 32, 32),
    )
    for name, x, options in (
        ("layer_norm", rows, {}),
        ("rms_norm", rows[:, :8], {}),
        ("geglu", rows, {}),
        ("group_norm", images, {"num_groups": 4}),
        ("group_norm", images, {"num_groups": 4, "channel_axis": -1}),
    ):
        x = x.detach().requires_grad_()
        y = getattr(nc, name)(x, **options)
        dy = buffer[-y.numel() :].view(y.shape)
        assert_last_rows(name, x, y, *torch.autograd.grad(y, x, dy), dy, **options)
        del y

    # One row, and one group, of that length. Each repeats a short one, so its statistics are known.
    short = torch.randn(1 << 20, device="cuda", dtype=torch.float16) + 1
    long = buffer[: 2049 << 20].view(2049, -1).copy_(short)
    expected = oracle.row_norm(short.cpu().double(), centered=True, eps=1e-5)[0]
    assert_close(nc.layer_norm(long.view(-1))[-(1 << 20) :].cpu().numpy(), expected)
    assert_close(nc.group_norm(long.view(1, 1, -1), 1)[0, 0, -(1 << 20) :].cpu().numpy(), expected)

    bias = torch.zeros(512, device="cuda", requires_grad=True)
    nc.layer_norm(rows, None, bias).backward(
        torch.full((), 0.1, device="cuda").half().expand_as(rows)
    )
    assert_close(
        bias.grad.cpu().numpy(),
        torch.full((512,), float(np.float16(0.1)) * len(rows), dtype=torch.float64),
    )


def test_running_out_of_memory_leaves_the_library_usable(cupy):
    x = torch.ones(1, 4096, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        nc.rms_norm(x.expand(1 << 26, -1))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        nc.rms_norm(cupy.broadcast_to(cupy.from_dlpack(x), (1 << 26, 4096)))
    assert torch.equal(nc.rms_norm(x, eps=0), x)


@pytest.mark.parametrize("kind", ["torch", "cupy"])
def test_ever_new_row_counts_leak_nothing(cupy, kind):
    x = torch.ones(10_001, 16, device="cuda")
    x = x if kind == "torch" else cupy.from_dlpack(x)

    def footprint(row_counts):
        for rows in row_counts:
            nc.rms_norm(x[:rows])
        for _ in range(3):  # each pass stops counting one more level of nested tuples
            gc.collect()
        used = torch.cuda.memory_allocated() + cupy.get_default_memory_pool().used_bytes()
        return len(compile._loaded), used, len(gc.get_objects())

    before, after = (
        footprint(range(1, 2 * _KEYS_KEPT)),
        footprint(range(2 * _KEYS_KEPT, 10_001)),
    )
    assert after[:2] == before[:2]
    assert after[2] < before[2] + 1000


def test_x_on_a_device_that_is_not_current(cupy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = image(0)
    assert torch.equal(chain(x.to("cuda:1")).cpu(), chain(x).cpu())
    np.testing.assert_array_equal(chain(cupy.from_dlpack(x.to("cuda:1"))).get(), chain(x).cpu())
    assert torch.cuda.current_device() == 0


FIRST_CALL = """
import os, sys, normcupy as nc
if "fork" in sys.argv and os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
import cupy, numpy
print(nc.rms_norm(cupy.asarray(numpy.full((2, 40), 3, "float32")), eps=0).get().mean().round(4))
"""


def start(cache, *arguments):
    environment = os.environ | {"CUPY_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", FIRST_CALL, *arguments]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_eight_processes_compile_at_once_after_a_fork(tmp_path):
    processes = [start(tmp_path, "fork") for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["1.0\n"] * 8
    assert len(list(tmp_path.glob("*.cubin"))) == 1


def test_a_cache_that_cannot_be_written_says_what_to_set():
    assert "set CUPY_CACHE_DIR" in start("/proc/self").communicate()[0]


def test_the_loss_and_dropout_over_more_than_two_to_the_32_elements(cupy):
    needs_gigabytes(30)
    rows, classes = 85_472, 50_257  # The last eight rows start at a multiple of 8.
    logits = torch.randn(rows, classes, device="cuda", dtype=torch.bfloat16).requires_grad_()
    labels = torch.randint(classes, (rows,), device="cuda")
    losses = nc.cross_entropy(logits, labels, reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    last = logits[-8:].detach().double().requires_grad_()
    wanted = torch.nn.functional.cross_entropy(last, labels[-8:], reduction="none")
    assert_close(losses[-8:], wanted)
    assert_close(gradient[-8:], torch.autograd.grad(wanted.sum(), last)[0])

    nc.dropout(logits.detach(), 0.5, key=3, out=gradient)
    mask = oracle_mask((classes,), 0.5, 3, start=(rows - 8) * classes)
    assert_close(gradient[-8], last[0].detach().cpu() * torch.from_numpy(mask))
