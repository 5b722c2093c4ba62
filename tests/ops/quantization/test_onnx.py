"""Quantised results in exported ONNX models."""

import numpy as np
import onnxruntime
import pytest
import torch
from checks import normal
from quantized import assert_quantized

import normcupy as nc

pytestmark = [pytest.mark.no_gpu, pytest.mark.filterwarnings("ignore")]
FORMATS = [nc.INT8(), nc.INT8(0.01), nc.FP8(block=32, power_of_two=True)]


class Quantizes(torch.nn.Module):
    def __init__(self, formats):
        super().__init__()
        self.formats = formats

    def forward(self, x):
        pairs = [nc.quantize(x, format) for format in self.formats]
        return [each for values, scale in pairs for each in (values.float(), scale * 1)]


def test_int8_and_powers_of_two():
    x = normal((3, 64))
    x[2, 0] = np.nan
    model = torch.onnx.export(Quantizes(FORMATS).eval(), (torch.tensor(x),), verbose=False)
    session = onnxruntime.InferenceSession(model.model_proto.SerializeToString())
    found = session.run(None, {"x": x})
    dtypes = np.int8, np.int8, "float8_e4m3fn"
    for values, scale, format, dtype in zip(found[::2], found[1::2], FORMATS, dtypes, strict=True):
        assert_quantized(
            values[:2].astype(dtype), scale[:2] if scale.ndim else scale, x[:2], format
        )
    assert np.isnan(found[1][2, 0])
    assert found[2][2, 0] == -128


def test_the_small_block_formats_are_refused():
    with pytest.raises(Exception, match="cannot be exported to ONNX"):
        torch.onnx.export(Quantizes([nc.MXFP8()]).eval(), (torch.ones(3, 64),), verbose=False)
