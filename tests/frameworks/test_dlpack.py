import gc
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from backends import Producer
from checks import BF16, as_double, assert_close, normal

import normcupy as nc
from normcupy._base.code_builder import CodeBuilder
from normcupy._frameworks.dlpack import abi, exchange, views


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def address(view):
    return view.ctypes.data if isinstance(view, np.ndarray) else view.data.ptr


def on_host(array):
    if isinstance(array, torch.Tensor):
        return array.float().cpu().numpy().astype(BF16)
    return array.get() if hasattr(array, "get") else np.asarray(array)


def each_kind(host, device):
    tensor = torch.tensor(host.astype("float32"), device=device).bfloat16()
    native = host if device == "cpu" else __import__("cupy").asarray(host)
    return [
        native,
        tensor,
        jax.device_put(host, jax.devices(device)[0]),
        Producer(tensor),
        OldProducer(tensor),
    ]


def test_any_kind_of_x_with_any_kind_of_weight(device):
    x, weight = normal((4, 8), BF16), normal(8, BF16)
    expected = oracle.row_norm(as_double(x), as_double(weight), centered=False, eps=1e-6)[0]
    kinds = each_kind(x, device)
    for given in kinds:
        for other in each_kind(weight, device):
            y = nc.rms_norm(given, other)
            assert type(y) is type(kinds[0] if isinstance(given, Producer) else given)
            assert_close(on_host(y), expected)


def test_nothing_is_copied(device):
    _, tensor, array, producer, _ = each_kind(normal((4, 8), BF16), device)
    assert address(views.view("x", Producer(tensor[1:, ::2]))) == tensor[1:].data_ptr()
    assert address(views.view("x", array)) == array.unsafe_buffer_pointer()
    expected = nc.rms_norm(tensor)
    assert address(nc.rms_norm(producer, out=producer)) == tensor.data_ptr()
    assert torch.equal(tensor, expected)


def test_the_exchange_api_gives_a_views_own_address(device):
    code, tensor = (
        CodeBuilder("address", ["x"]),
        torch.ones(4, 8, device=device, dtype=torch.bfloat16),
    )
    code.add("x_start = x.storage_offset()")
    exchange.write_addresses(code, torch.Tensor, ["x"])
    code.add("return x_at")
    for view in (tensor, tensor[1:, 3::2], torch.nn.Parameter(tensor[2])):
        assert code.function()(view) == view.data_ptr()


def test_nothing_is_kept_alive(device):
    tensor = torch.ones(4, 8, device=device)
    memory = weakref.ref(tensor.untyped_storage())
    nc.rms_norm(Producer(tensor))
    nc.rms_norm(tensor, out=tensor)
    with pytest.raises(ValueError, match="weight has shape"):
        nc.rms_norm(Producer(tensor), Producer(tensor[:, :3]))
    del tensor
    gc.collect()
    assert memory() is None


def test_a_read_only_producer_is_not_written():
    x = normal((4, 8))
    x.flags.writeable = False
    assert_close(
        nc.rms_norm(Producer(x)), oracle.row_norm(as_double(x), centered=False, eps=1e-6)[0]
    )
    with pytest.raises(ValueError, match="out is read-only"):
        nc.rms_norm(x.copy(), out=Producer(x))


def test_a_gradient_from_another_framework_is_not_dropped():
    x, weight = normal((4, 8)), torch.ones(8, requires_grad=True)
    for call in (
        lambda: nc.rms_norm(x, weight),
        lambda: nc.rms_norm(jnp.asarray(x), weight),
        lambda: nc.vjp(lambda x: nc.rms_norm(x, weight), x),
        lambda: nc.vjp(lambda weight: nc.rms_norm(torch.tensor(x), weight), x[0]),
        lambda: torch.func.grad(lambda weight: torch.tensor(nc.rms_norm(x, weight)).sum())(weight),
    ):
        with pytest.raises(TypeError, match=r"gradient|traced"):
            call()
    with torch.no_grad():
        assert isinstance(nc.rms_norm(x, weight), np.ndarray)


class CopyingProducer(Producer):
    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request | {"copy": True})


class PinnedProducer(Producer):
    """Calls host memory pinned, as the libraries that pin it do."""

    def __dlpack__(self, **request):
        capsule = self.array.__dlpack__(**request)
        pointer = abi.capsule_pointer(capsule, b"dltensor_versioned")
        abi.VersionedTensor.from_address(pointer).tensor.device[0] = 3
        return capsule

    def __dlpack_device__(self):
        return 3, 0


class Subclass(torch.Tensor):
    pass


def misaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:]
    view = memory.view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", "u1")])
    records["value"] = array
    return records["value"]


def read_only(array):
    return np.broadcast_to(array.copy(), array.shape)


HOST_KINDS = {
    "numpy": np.copy,
    "misaligned": misaligned,
    "odd strides": in_records,
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "read-only": read_only,
    "torch": torch.tensor,
    "negated": lambda a: torch._neg_view(torch.tensor(-a)),
    "subclass": lambda a: torch.tensor(a).as_subclass(Subclass),
    "jax": lambda a: jax.device_put(a, jax.devices("cpu")[0]),
    "producer": lambda a: Producer(a.copy()),
    "misaligned producer": lambda a: Producer(misaligned(a)),
    "read-only producer": lambda a: Producer(read_only(a)),
    "old producer": lambda a: OldProducer(torch.tensor(a)),
    "copying producer": lambda a: CopyingProducer(a.copy()),
    "pinned producer": lambda a: PinnedProducer(a.copy()),
    "pinned numpy": lambda a: np.from_dlpack(PinnedProducer(a.copy())),
}
ALWAYS_WRITTEN = ("numpy", "torch", "subclass", "producer", "pinned producer", "pinned numpy")


def values_of(array):
    array = array.array if isinstance(array, Producer) else array
    return np.array(array.resolve_neg().numpy() if torch.is_tensor(array) else array, "float32")


@pytest.mark.no_gpu
@pytest.mark.parametrize("x_kind", HOST_KINDS)
def test_every_kind_of_input_is_read_and_every_output_written_or_refused(x_kind):
    x, residual, before = (normal((4, 8), seed=seed) for seed in range(3))
    total = as_double(x) + as_double(residual)
    y = oracle.row_norm(total, centered=False, eps=1e-6)[0]
    for kind, make in HOST_KINDS.items():
        if (x_kind, kind) != ("jax", "pinned numpy"):
            assert_close(values_of(nc.add_rms_norm(HOST_KINDS[x_kind](x), make(residual))[0]), y)
        for argument, expected in (("out", y), ("residual_out", total)):
            out = make(before)
            try:
                nc.add_rms_norm(HOST_KINDS[x_kind](x), residual, **{argument: out})
            except ValueError as error:
                assert str(error).startswith(argument), (kind, error)
                assert x_kind == "jax" or kind not in ALWAYS_WRITTEN, (kind, error)
                assert (values_of(out) == before).all(), kind
            else:
                assert_close(values_of(out), expected, what=f"{argument}={kind}")


def test_negative_strides_on_axes_of_one_element_or_none():
    weight = np.arange(8, dtype="float32")
    y = nc.rms_norm(torch.ones(2, 8), weight[None][::-1, ::-1], eps=0)
    assert y.tolist() == [[7, 6, 5, 4, 3, 2, 1, 0]] * 2
    assert nc.rms_norm(torch.ones(2, 0), weight[::-1][:0]).shape == (2, 0)


def test_a_producer_whose_memory_was_freed(device):
    x, weight = torch.ones(4, 8, device=device), torch.ones(8, device=device)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight has no memory"):
        nc.rms_norm(x, Producer(weight))


@pytest.mark.gpu
def test_managed_memory_and_negative_strides_beside_a_torch_x():
    import cupy

    def managed(host):
        array = cupy.ndarray(host.shape, host.dtype, cupy.cuda.malloc_managed(host.nbytes))
        array.set(host)
        return array

    x, weight = normal((4, 8)), normal(8)
    expected = oracle.row_norm(as_double(x), as_double(weight), centered=False, eps=1e-6)[0]
    tensor = torch.tensor(x, device="cuda")
    for wrap in (lambda array: array, Producer, OldProducer):
        out = managed(np.zeros_like(x))
        nc.rms_norm(tensor, wrap(managed(weight)), out=wrap(out))
        assert_close(out.get(), expected)
        y = nc.rms_norm(wrap(managed(x)), torch.tensor(weight, device="cuda"))
        assert_close(y.get(), expected)
    y = nc.rms_norm(tensor, cupy.asarray(weight[::-1].copy())[::-1])
    assert_close(y.cpu().numpy(), expected)


@pytest.mark.gpu
def test_pinned_tensors_are_host_arrays():
    x, weight = normal((4, 8)), normal(8)
    expected = oracle.row_norm(as_double(x), as_double(weight), centered=False, eps=1e-6)[0]
    for first in (x, torch.tensor(x).pin_memory(), Producer(torch.tensor(x).pin_memory())):
        for wrap in (lambda tensor: tensor, Producer):
            out = torch.zeros(4, 8).pin_memory()
            nc.rms_norm(first, wrap(torch.tensor(weight).pin_memory()), out=wrap(out))
            assert_close(out.numpy(), expected)


@pytest.mark.gpu
def test_an_array_with_only_the_cuda_array_interface_is_used_in_place():
    import cupy

    def bare(array, **changes):
        return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes)

    x, out = cupy.asarray(normal((4, 16))), cupy.zeros((4, 8), "float32")
    expected = oracle.row_norm(as_double(x.get()[:, ::-2]), None, centered=False, eps=1e-6)[0]
    assert address(nc.rms_norm(bare(x[:, ::-2]), out=bare(out))) == out.data.ptr
    assert_close(out.get(), expected)
    assert (nc.fuse(lambda a: 2 * a)(bare(x)) == 2 * x).all()
    assert nc.rms_norm(bare(x[:0])).shape == (0, 16)
    with pytest.raises(ValueError, match="out is read-only"):
        nc.rms_norm(out, out=bare(out, data=(out.data.ptr, True)))


@pytest.mark.gpu
def test_numbas_arrays_are_accepted():
    cuda, x = pytest.importorskip("numba.cuda"), normal((4, 8))
    y = nc.rms_norm(cuda.to_device(x, stream=cuda.stream()))
    assert_close(y.get(), oracle.row_norm(as_double(x), None, centered=False, eps=1e-6)[0])
