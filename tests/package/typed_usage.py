"""The types that a user sees. Nothing runs this file; `make lint` has mypy check it."""

from typing import Any, assert_type

import jax
import numpy as np
import torch
from numpy.typing import NDArray

import normcupy as nc

Host = NDArray[np.float32]


def results_have_the_type_of_x(t: torch.Tensor, j: jax.Array, h: Host) -> None:
    assert_type(nc.rms_norm(t, h), torch.Tensor)
    assert_type(nc.layer_norm(j, activation="silu"), jax.Array)
    assert_type(nc.l2_norm(h), Host)
    assert_type(nc.group_norm(t, 4), torch.Tensor)
    assert_type(nc.add_rms_norm(t, t), tuple[torch.Tensor, torch.Tensor])
    assert_type(nc.add_layer_norm(j, j), tuple[jax.Array, jax.Array])
    assert_type(nc.swiglu(t), torch.Tensor)
    assert_type(nc.geglu(j, j), jax.Array)
    assert_type(nc.reglu(h), Host)
    assert_type(nc.rope(t, t, t), torch.Tensor)
    assert_type(nc.qk_norm_rope(j, j, j, None, j, j), tuple[jax.Array, jax.Array])
    assert_type(nc.math.silu(t), torch.Tensor)
    assert_type(nc.stop_gradient(h), Host)
    assert_type(nc.nn.RMSNorm(8)(h), Host)


def quantised_results_are_pairs(t: torch.Tensor) -> None:
    assert_type(nc.rms_norm(t, quantize=nc.FP8()), tuple[torch.Tensor, torch.Tensor])
    assert_type(nc.swiglu(t, quantize=nc.INT8()), tuple[torch.Tensor, torch.Tensor])
    assert_type(nc.quantize(t, nc.MXFP8()), tuple[torch.Tensor, torch.Tensor])


@nc.fuse
def scaled(x: torch.Tensor, scale: float) -> torch.Tensor:
    return nc.rms_norm(x) * scale


def a_fused_function_keeps_its_result_type(t: torch.Tensor) -> None:
    assert_type(scaled(t, 2.0), torch.Tensor)
    scaled(t, 2.0, out=t)


def submodules_need_no_import(model: torch.nn.Module) -> Any:
    assert_type(nc.torch.patch(model), nc.torch.PatchReport)
    return nc.compat.flashinfer.rmsnorm, nc.flax.RMSNorm, nc.jax


def a_misspelt_name_is_an_error() -> Any:
    return nc.rmsnorm  # type: ignore[attr-defined]
