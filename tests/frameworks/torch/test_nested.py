"""normcupy.torch's modules on nested tensors."""

import oracle
import pytest
import torch
from torch import nn
from torch_calls import assert_same

import normcupy as nc
import normcupy.torch as nct

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
LAYOUTS = pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)


def pieces(device):
    return [torch.randn(rows, 2, 8, device=device, requires_grad=True) for rows in (4, 1, 3)]


def assert_trains_alike(found, expected, leaves):
    gradients = []
    for results in (found, expected):
        loss = sum(each.sin().sum() for each in results)
        gradients.append((*results, *torch.autograd.grad(loss, leaves)))
    for pair in zip(*gradients, strict=True):
        assert_same(*pair)


@LAYOUTS
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("RMSNorm", (8,)), ("LayerNorm", (8,)), ("LayerNorm", ((2, 8),)), ("GroupNorm", (1, 4))],
)
def test_norms_give_torchs_result_or_error(device, layout, name, arguments):
    theirs, ours = (getattr(each, name)(*arguments, device=device) for each in (nn, nct))
    ours.weight = theirs.weight = nn.Parameter(torch.randn_like(theirs.weight))
    leaves = pieces(device)
    x, again = (torch.nested.as_nested_tensor(leaves, layout=layout) for _ in range(2))
    try:
        expected = theirs(again)
    except Exception as error:
        with pytest.raises(type(error)):
            ours(x)
    else:
        y = ours(x)
        assert y.layout == layout
        assert_trains_alike(y.unbind(), expected.unbind(), [*leaves, ours.weight])


@LAYOUTS
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("module", "activation"), [(nct.SwiGLU, "silu"), (nct.GeGLU, "gelu_tanh")])
def test_gated_modules(device, layout, packed, module, activation):
    leaves = pieces(device)
    x = torch.nested.as_nested_tensor(leaves, layout=layout).transpose(1, 2).clone()
    y = module(packing="interleaved")(x, None if packed else x * 2)
    assert (y + y).layout == layout
    assert layout == torch.strided or y.shape[:3] == x.shape[:3]
    doubles = [leaf.double().transpose(0, 1) for leaf in leaves]
    options = {"activation": activation, "packing": "interleaved"}
    expected = [oracle.gated(d, None if packed else d * 2, **options)[0] for d in doubles]
    assert_trains_alike(y.unbind(), expected, leaves)


def test_a_gated_result_pads_to_the_longest_piece(device):
    x = torch.nested.as_nested_tensor(pieces(device), layout=torch.jagged)
    assert nct.SwiGLU()(x).to_padded_tensor(0).shape == (3, 4, 2, 4)
    assert nct.SwiGLU()(x, x).to_padded_tensor(0).shape == (3, 4, 2, 8)


def test_gated_modules_refuse_what_does_not_line_up(device):
    x, other = (
        torch.nested.as_nested_tensor(each, layout=torch.jagged)
        for each in (pieces(device), pieces(device)[::-1])
    )
    with pytest.raises(ValueError, match="same offsets"):
        nct.SwiGLU()(x, other)
    with pytest.raises(TypeError, match="up must be"):
        nct.SwiGLU()(x, x.values())
    with pytest.raises(ValueError, match="ragged"):
        nct.SwiGLU()(x.transpose(1, 3))


def test_a_nested_tensor_that_meets_a_cached_call(device):
    x = torch.ones(4, 8, device=device)
    nested = torch.nested.nested_tensor([x[:2], x[:2]])
    patched = torch.nn.LayerNorm(8, device=device)
    nct.patch(patched)
    nc.rms_norm(x, x.clone(), out=x.clone()), patched(x)
    for arguments in ((nested, x, x.clone()), (x, nested, x.clone()), (x, x.clone(), nested)):
        with pytest.raises(TypeError, match="nested"):
            nc.rms_norm(*arguments[:2], out=arguments[2])
    assert not patched(nested).unbind()[0].any()
