"""The ops in float64, written from their definitions. It shares no code with normcupy.

Gradients come from torch's autograd, so no derivative is written out here to be wrong alike.
Each function returns its result and what it normalised, with that value's 1 / deviation.
"""

import torch
from torch.nn import functional

ACTIVATIONS = {
    None: lambda v: v,
    "relu": torch.relu,
    "silu": lambda v: v * torch.sigmoid(v),
    "gelu": lambda v: v * 0.5 * torch.special.erfc(-v / 2**0.5),
    "gelu_tanh": lambda v: functional.gelu(v, approximate="tanh"),
}


class Normalized:
    """(v - mean) / deviation over some axes, with what the accuracy guarantee refers to."""

    def __init__(self, v, axes, eps, centered, total=torch.mean):
        mean = v.mean(axes, keepdim=True) if centered else torch.zeros(())
        self.rstd = (total((v - mean) ** 2, axes, keepdim=True) + eps) ** -0.5
        self.n = (v - mean) * self.rstd
        self.mean, self.source = mean, v

    @property
    def conditioning(self):
        return max(1.0, float((self.mean * self.rstd).detach().abs().max()))


def row_norm(
    x, weight=None, bias=None, gate=None, *, centered, eps, axis=-1, weight_offset=0.0,
    gate_position="after", activation=None,
):  # fmt: skip
    if gate is not None and gate_position == "before":
        x = x * ACTIVATIONS["silu"](gate)
    normalized = Normalized(x, axis, eps, centered)
    y = normalized.n
    if weight is not None:
        y = y * (weight + weight_offset)
    if bias is not None:
        y = y + bias
    if gate is not None and gate_position == "after":
        y = y * ACTIVATIONS["silu"](gate)
    return ACTIVATIONS[activation](y), normalized


def l2_norm(x, *, axis=-1, eps=1e-6):
    normalized = Normalized(x, axis, eps, centered=False, total=torch.sum)
    return normalized.n, normalized


def group_norm(
    x, weight=None, bias=None, pre_bias=None, *, num_groups, eps=1e-5, activation=None,
    channel_axis=1,
):  # fmt: skip
    if channel_axis == 0:
        options = {"num_groups": num_groups, "eps": eps, "activation": activation}
        y, normalized = group_norm(x[None], weight, bias, pre_bias, **options)
        return y[0], normalized
    x = x.movedim(channel_axis, 1)

    def per_channel(parameter):
        return parameter.reshape(-1, x.shape[1], *[1] * (x.ndim - 2))

    if pre_bias is not None:
        x = x + per_channel(pre_bias)
    normalized = Normalized(x.reshape(len(x), num_groups, -1), -1, eps, centered=True)
    y = normalized.n.reshape(x.shape)
    if weight is not None:
        y = y * per_channel(weight)
    if bias is not None:
        y = y + per_channel(bias)
    return ACTIVATIONS[activation](y).movedim(1, channel_axis), normalized


def gated(x, up=None, *, activation, packing="gate_up", limit=None, alpha=1.0, up_offset=0.0):
    if up is None and packing == "interleaved":
        x, up = x[..., ::2], x[..., 1::2]
    elif up is None:
        x, up = x.chunk(2, -1) if packing == "gate_up" else x.chunk(2, -1)[::-1]
    if limit is not None:
        x, up = x.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](alpha * x) / alpha * (up + up_offset), None


def evaluate(name, arrays, options):
    """What `normcupy.<name>` should give for y. For add + norm, `arrays["x"]` is the total."""
    options = {k: v for k, v in options.items() if k not in ("dtype", "rounding", "quantize")}
    if name == "group_norm":
        return group_norm(**arrays, **options)
    if name == "l2_norm":
        return l2_norm(**arrays, **options)
    if name.endswith("norm"):
        centered = "layer" in name
        return row_norm(
            **arrays, centered=centered, **{"eps": 1e-5 if centered else 1e-6, **options}
        )
    activation = {"swiglu": "silu", "reglu": "relu"}.get(name)
    if name == "geglu":
        activation = "gelu" if options.pop("approximate", "tanh") == "none" else "gelu_tanh"
    return gated(**arrays, activation=activation, **options)


def one_result(name, arrays, options):
    """y, plus the total if there is one, so that both get a cotangent."""
    if "residual" not in arrays:
        return evaluate(name, arrays, options)[0]
    total = arrays["x"] + arrays["residual"]
    others = {key: array for key, array in arrays.items() if key != "residual"}
    return evaluate(name, others | {"x": total}, options)[0] + total
