"""What format 2's files hold: a formula with every kind of step. `m` is a namespace of ops."""

SHAPES = [(2, 3, 8), (2, 3, 8), (8,), (3, 1)]


def formula(m, x, up, weight, scale, eps, alpha):
    gated = m.swiglu(x, up, alpha=alpha) - m.gelu(x) * m.gelu(up, approximate="none")
    y = m.layer_norm(m.rms_norm(gated, weight, eps=eps) * scale + m.reglu(-up, x))
    spread = (m.abs(x) + 1) ** 1.5 / m.sqrt(m.exp(up).sum(-1, keepdims=True))
    other = m.where(x <= 0, m.log(m.softplus(x)), m.tanh(spread)) + m.sigmoid(m.stop_gradient(up))
    return y, m.where(x < up, other, x.mean(-1, keepdims=True))


def rounding(x, bfloat16):
    return x.astype(bfloat16) * 3


NUMBERS = (0.25, 1.702)
