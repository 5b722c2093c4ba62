import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from checks import BF16, as_double, assert_close, normal

import normcupy as nc
from normcupy._frameworks import dlpack
from normcupy._straight_line import StraightLine


class Producer:
    """Has nothing but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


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
    assert address(dlpack.view("x", Producer(tensor[1:, ::2]))) == tensor[1:].data_ptr()
    assert address(dlpack.view("x", array)) == array.unsafe_buffer_pointer()
    expected = nc.rms_norm(tensor)
    assert address(nc.rms_norm(producer, out=producer)) == tensor.data_ptr()
    assert torch.equal(tensor, expected)


def test_the_exchange_api_gives_a_views_own_address(device):
    code, tensor = StraightLine("x"), torch.ones(4, 8, device=device, dtype=torch.bfloat16)
    dlpack.write_addresses(code, torch.Tensor, ["x"])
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
