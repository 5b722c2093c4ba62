"""What format 7's files hold: products, and a model that is replayed as CUDA graphs."""

import numpy as np


def values(*shape, seed=0):
    steps = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + seed
    return (steps * 7 % 13 - 5.75) / 8


def arrays(rows):
    """Gives x, a gain, two weights, a bias and labels."""
    labels = np.arange(rows, dtype=np.int32) * 3 % 5
    return values(rows, 8), values(8, seed=1), values(5, 8), values(5, 8, seed=4), values(5), labels


def results(nc, x, gain, gate, up, bias, labels):
    @nc.fuse
    def block(x, gain, gate, up):
        h = nc.rms_norm(x, gain)
        return nc.swiglu(nc.linear(h, gate), nc.linear(h, up)), x * gain

    late_norm = nc.fuse(lambda x, w: nc.linear(x, w) / (x * x).mean(-1, keepdims=True))
    return (
        nc.linear(x, gate),
        nc.linear(x, up, bias),
        *block(x, gain, gate, up),
        late_norm(x, up),
        nc.linear_cross_entropy(x, gate, labels),
    )


def model(torch):
    nn = torch.nn
    layers = [nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 8), nn.SiLU()) for _ in range(2)]
    for seed, parameter in enumerate((whole := nn.Sequential(*layers)).parameters()):
        parameter.data = torch.from_numpy(values(*parameter.shape, seed=seed))
    return whole
