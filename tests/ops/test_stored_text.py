"""The text that stands for a call in an exported program may come back damaged."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import normcupy.jax  # noqa: F401
from normcupy._base.quantization import Quantization
from normcupy._frameworks.torch import library  # noqa: F401
from normcupy._ops import OPS

pytestmark = pytest.mark.no_gpu
DAMAGED = "is damaged, or was written by a later release"

VALID = {
    "activation": "gelu",
    "alpha": 1.702,
    "axis": (0, -1),
    "batch": 2,
    "channel_axis": -1,
    "dtype": "bfloat16",
    "eps": 0.0,
    "formula": "1;array:0;result:float32 0",
    "groups": 32,
    "limit": 7.0,
    "numbers": (0.5, float("inf")),
    "packing": "interleaved",
    "quantization": Quantization("e2m1", "e4m3", 16, swizzle=True, number=0.25),
    "rotary_dim": 64,
    "up_offset": 1.0,
    "weight_offset": -1.0,
}
OUT_OF_RANGE = {
    "activation": "none",
    "axis": [],
    "batch": -1,
    "channel_axis": 2,
    "dtype": "uint8",
    "eps": -1.0,
    "groups": 0,
    "limit": -1.0,
    "rotary_dim": 0,
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_option_comes_back(op):
    defaults = op.options_type._field_defaults
    options = op.options_type(**{key: VALID.get(key, not defaults[key]) for key in defaults})
    assert op.decode(op.encode(options, op.outputs)) == (options, op.outputs)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_option_is_checked(op):
    for field, default in op.options_type._field_defaults.items():
        wrong = [
            "relu; int planted",
            {},
            [1 if field == "numbers" else 1.5],
            [[1]],
            float("nan"),
            1e39,
        ]
        wrong.append(1 if isinstance(default, bool) else True)
        wrong += [OUT_OF_RANGE[field]] if field in OUT_OF_RANGE else []
        wrong += [] if default is None else [None]
        for value in wrong:
            with pytest.raises(ValueError, match=DAMAGED):
                op.decode(json.dumps({field: value, "wanted": []}))


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"wanted":[]',
        "[]",
        "{}",
        '{"wanted":"y"}',
        '{"wanted":["z"]}',
        '{"wanted":[["y"]]}',
        '{"groups":2,"wanted":[]}',
        '{"activation":"relu; int planted","wanted":[]}',
        '{"alpha":1' + "0" * 400 + ',"wanted":[]}',
        "[" * 100_000,
    ],
    ids=lambda text: text[:30],
)
def test_a_torch_operator_refuses_damaged_text(text):
    with pytest.raises(ValueError, match=DAMAGED) as raised:
        torch.ops.normcupy.gated(torch.ones(2, 4), None, None, text)
    assert len(str(raised.value)) < 500


@pytest.mark.parametrize(
    "fields",
    [
        {"fp8": "int8"},
        {"fp8_block": 8},
        {"fp8": "e4m3", "fp8_block": 0},
        {"fp8": "e4m3", "fp8_scale": -1.0},
        {"quantization": Quantization("e4m3; int planted")},
        {"quantization": Quantization("e2m1")},
        {"quantization": Quantization("int8", block=8)},
        {"quantization": Quantization(scales="e8m0", block=3)},
        {"quantization": Quantization(swizzle=True)},
        {"quantization": Quantization(power_of_two=1)},
        {"quantization": Quantization(block=8, row_multiple=10**30)},
    ],
    ids=str,
)
def test_a_stored_format_must_be_one_of_ours(fields):
    with pytest.raises(ValueError, match=DAMAGED):
        OPS["gated"].decode(json.dumps({**fields, "wanted": []}))


def test_more_mapped_axes_than_x_has():
    x = torch.ones(2, 4)
    with pytest.raises(ValueError, match="3 mapped axes"):
        torch.ops.normcupy.gated(x, x, None, '{"batch":3,"wanted":[]}')


@pytest.mark.parametrize(
    "text",
    [
        "gated",
        'gates x,y {"wanted":[]}',
        'gated y,x {"wanted":[]}',
        'gated x,x {"wanted":[]}',
        'gated x {"wanted":[]}',
        'gated x,y,found_scale {"fp8":"e4m3","wanted":[]}',
        'row_norm x,y {"wanted":[]}',
        'gated x,y {"activation":"relu; int planted","wanted":[]}',
    ],
)
def test_a_custom_call_refuses_damaged_text(text):
    def run(text):
        with jax.default_device(jax.devices("cpu")[0]):
            call = jax.ffi.ffi_call("normcupy", jax.ShapeDtypeStruct((1, 2), np.float32))
            return call(jnp.array([[1.0, 2, 3, 4]]), call=text).tolist()

    assert run('gated x,y {"activation":"relu","wanted":[]}') == [[3, 8]]
    with pytest.raises(Exception, match=DAMAGED):
        run(text)
