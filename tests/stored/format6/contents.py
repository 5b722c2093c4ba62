"""What format 6's files hold: softmax, the losses, dropout, and more functions in a formula."""

import numpy as np

X = (np.arange(32, dtype=np.float32).reshape(4, 8) * 7 % 13 - 6.25) / 4
WEIGHT = np.arange(40, dtype=np.float32).reshape(5, 8) * 3 % 7 / 8
LABELS = np.array([4, -100, 0, 2], np.int32)
KEY = np.array(-5, np.int32)
ARRAYS = X, WEIGHT, LABELS, KEY
OPTIONS = {"label_smoothing": 0.125, "softcap": 3.0, "z_loss": 0.25}
RATE = 0.25


def functions(m, x):
    smooth = m.sin(x) + 2 * m.cos(x) + 3 * m.erf(x) + 4 * m.log1p(x * x) + 5 * m.expm1(x)
    return smooth + 6 * m.floor(x) + 7 * m.round(x)


def results(nc, x, weight, labels, key):
    return (
        nc.fuse(lambda x: functions(nc.math, x) - x.amax(-1, keepdims=True))(x),
        nc.softmax(x),
        nc.log_softmax(x),
        nc.logsumexp(x),
        nc.dropout(x, RATE, key=key),
        nc.cross_entropy(x, labels, reduction="none", **OPTIONS),
        nc.linear_cross_entropy(x, weight, labels, reduction="none", **OPTIONS),
        nc.linear_cross_entropy(x, weight, labels, **OPTIONS),
    )
