"""Random small torch programs, with views and in-place updates, and their comparison with eager."""

import contextlib
import functools
import operator
import random
import warnings
from itertools import chain, combinations

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from normcupy.torch._rewrite import rewrite
from normcupy.torch._rewrite.passes.dropout import key_dropouts

UNARY = [
    "F.silu({a})", "F.gelu({a})", "F.gelu({a}, approximate='tanh')", "torch.tanh({a})", "-{a}",
    "{a}.sigmoid()", "{a} * 0.7", "1 - {a}", "{a} / 3", "2 + {a}", "{a}.relu()", "{a} * 1.0 + 0",
    "{a}.clamp(-0.9, 0.8)", "F.softplus({a})", "({a} * {a} + 1).rsqrt()", "{a}.tanh().exp()",
    "({a}.abs() + 1).log()", "F.leaky_relu({a}, 0.2)", "{a}.tanh() ** 3", "1 / ({a}.square() + 1)",
    "{a}.clone()", "{a}.contiguous()", "F.dropout({a}, 0.3, False)", "{a}.detach()", "{a}.sin()",
    "{a}.softmax({d})", "{a}.cumsum({d})",
]  # fmt: skip
BINARY = [
    "{a} + {b}", "{a} * {b}", "{b} - {a}", "{a} / ({b}.abs() + 1)", "{a} * (1 + {b})",
    "torch.add({a}, {b}, alpha=-2)", "torch.addcmul({a}, {a}, {b}, value=0.5)", "{a} + {p}",
    "{p} * {a}", "F.silu({a}) * {b}", "{a}.type_as({b}) + {p}",
]  # fmt: skip
NORMS = [
    "F.layer_norm({a}, {a}.shape[-1:], {w}, {w})", "F.rms_norm({a}, {a}.shape[-1:], {w}, 0.01)",
    "F.layer_norm({a}, {a}.shape[-2:], eps=0.01)", "F.normalize({a} + 0.1, dim={d}, eps=0.01)",
    "{a} * torch.rsqrt({a}.pow(2).mean({d}, keepdim=True) + 0.01)",
    "({a} - {a}.mean({d}, True)) / ({a}.var({d}, keepdim=True, unbiased=False) + 0.01).sqrt()",
    "{a} / ({a}.norm(dim={d}, keepdim=True) + 1)", "{a}.mean({d}, keepdim=True)",
    "{a} * {a}.sum(({d}, {e}), keepdim=True).tanh()", "{a}.sum({d})",
]  # fmt: skip
VIEWS = [
    "{a}.transpose({d}, {e})", "{a}.flatten(-2)", "{a}.flatten(0, 1)",
    "{a}.unflatten({d}, (2, -1))", "{a}.unflatten({d}, (-1, 3))", "{a}.reshape({a}.shape[::-1])",
    "{a}.unsqueeze({d})", "{a}[..., 1:]", "{a}[:, ::2]", "{a}[..., 1::2]", "{a}[-1]",
    "{a}[:, None, -2:]", "{a}.squeeze()", "{a}.chunk(2, {d})[1]", "{a}.split(2, dim={d})[-1]",
    "{a}.unbind({d})[0]", "{a}.movedim({d}, {e})", "{a}.narrow({d}, 1, 2)",
    "{a}.unsqueeze(1).expand(-1, 3, *{a}.shape[1:])", "{a}.view(-1, 4)",
    "{a}.repeat_interleave(2, {d})", "{a}.repeat(2, *[1] * ({a}.ndim - 1))", "{a}.select({d}, -1)",
    "F.interpolate({a}, scale_factor=2.0)", "F.pad({a}, (1, 2))", "F.pad({a}, (0, 0, 2, 1))",
    "F.pad({a}, (1, -1), value=2.0)", "torch.cat([{a}, {b}], {d})", "torch.stack([{b}, {a}], {d})",
    "torch.cat([{a}.tanh(), {b}, {a}], dim={d})",
]  # fmt: skip
IDIOMS = [
    "glu({a}, {d})", "rotate_half({a}, {t}, {t})", "interleaved({a}, {t}, {p})",
    "assigned({a}, {t})", "complex_rope({a}, {t})", "halves({a}, {b})", "F.linear({a}, {m}, {w})",
    "F.conv2d({a}, {k}, {c})", "F.silu(F.group_norm({a}, 2, {c}, {c}))",
    "F.group_norm({a} + {c}[:, None, None], 2)", "frozen({a}, {b})",
]  # fmt: skip
UPDATES = [
    "{a}.add_({b})", "{a}.mul_(0.5)", "F.relu({a}, inplace=True)", "{a}[..., :1].zero_()",
    "{a}.copy_({b})", "added({a}, {b})", "{a}.transpose({d}, {e}).sub_(1)", "{a}.tanh_()",
]  # fmt: skip
RESPELLED = [
    "torch.addmm({w}, {a}.reshape(-1, {a}.shape[-1]), {m})", "{a}.masked_fill({p} > 0, 0.5)",
    "tail({a})", "tail({a} * {b})", "tail({a}.tanh().neg().transpose({d}, {e}))",
    "head({a}, {w})", "head(F.silu({a}), {w})", "sliced(F.linear({a}, {m}, {w}))",
    "F.linear({a}[:, 1:], {m}, {w})", "{a}.transpose(-1, -2) + {b}",
    "{a} * {b}.chunk(2, -1)[0].square().mean(-1, keepdim=True)", "{a}.chunk(2, -1)[1].tanh()",
]  # fmt: skip
FIRST_RESPELLED_SEED = 1000
# From this seed on, programs also draw from all of torch's functions and Python's operators.
FIRST_WIDE_SEED = 10_000
ARGUMENTS = [
    "{a}",
    "{a}",
    "{a}, {b}",
    "{a}, {d}",
    "{a}, 2",
    "{a}, {d}, {e}",
    "{a}, {p}",
    "{a}, 0.5",
]
GRADIENT_SHARERS = [
    "0.5 * {a}.mT + 0.5 * {b}.mT", "({a}.mT + {b}.mT) * 2", "torch.cat([{a}, {b}]) * 1.0",
    "{a}.T.T * 1 + {b}", "checkpoint(added, {a} * 2, {b}, use_reentrant=False)", "{a}.roll(1, {d})",
    "checkpoint(glu, {a}, {d}, use_reentrant=False)", "{a}.cpu()", "F.dropout2d({a}, 0.5, False)",
]  # fmt: skip


@functools.cache
def torchs_functions():
    """Spells each op that torch's own tests cover, but for those that give arbitrary numbers."""
    from torch.testing._internal.common_methods_invocations import op_db

    arbitrary = ("empty", "rand", "drop", "resize", "as_strided", "rrelu", "_pool", "linalg", "svd")
    drawn = {"normal", "bernoulli", "uniform", "cauchy", "exponential", "geometric", "log_normal"}
    names = {info.name for info in op_db if torch.float64 in info.supported_dtypes("cpu")} - drawn
    names = sorted(name for name in names if not any(word in name for word in arbitrary))
    found = [f"torch.{n}" for n in names if n[0] != "_" and "._" not in n]
    found += [f"torch.Tensor.{n}{end}" for n in names for end in ("", "_") if n[0] != "_"]
    found += [
        f"operator.{name}" for name in operator.__all__ if name not in ("call", "setitem")
    ] * 2
    return [each for each in found if callable(_resolved(each))]


def _resolved(path):
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(path.partition(".")[2])(globals()[path.partition(".")[0]])


def glu(x, dim):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def interleaved(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-b, a], -1).flatten(-2) * sin


def assigned(x, table):
    (a, b), out = x.unflatten(-1, (-1, 2)).unbind(-1), torch.empty_like(x)
    cos, sin = table[..., 0::2], table[..., 1::2]
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def complex_rope(x, table):
    a, b = (torch.view_as_complex(t.unflatten(-1, (-1, 2)).contiguous()) for t in (x, table))
    return torch.view_as_real(a * b).flatten(-2)


def halves(x, y):
    a, b = x.chunk(2, -1)
    return torch.cat([b.tanh() * a, (a.abs() + 1).log()], -1) + y


def tail(x):
    x[:, 1:] = x[:, 1:].sigmoid() * 2
    return x


def head(x, weight):
    x[..., :-2] = (x[..., 2:] + 1) * weight[2:]
    return x


def sliced(x):
    return x[..., 2:] * x[..., :2].tanh().sum(-1, keepdim=True)


def frozen(x, y):
    with torch.no_grad():
        z = x * y + 1
    return z * x


def added(x, y):
    x += y
    return x


class Program:
    """Its text makes a function of `inputs`, of which those in `learned` need gradients."""

    def __init__(self, seed, steps=10):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.trains, self.inputs, self.learned = seed % 3 > 0, [], []
        # Only a leaf that is passed itself can keep a gradient's memory, but it cannot be updated.
        self.passes_leaves = seed >= FIRST_WIDE_SEED and seed % 2 == 0
        self.is_checkpointed = False  # A checkpoint would hide the updates that autograd refuses.
        self.seed, self.lines, self.results = seed, [], []
        shape = self.random.choice([(2, 6, 8), (3, 4, 6, 4), (2, 4, 3, 12), (6, 16), (1, 6, 1, 8)])
        if seed >= FIRST_RESPELLED_SEED and seed % 4 == 0:
            shape = (1, 32, 32)  # which our kernels can transpose
        self.values = {}
        for _ in range(2):
            self._input(shape, order=self.random.random() < 0.3)
        while len(self.lines) < steps:
            self._step()
        made = [name for name in self.values if name[0] == "v"]
        self.results = sorted({made[-1], *self.random.sample(made, 2)})
        self.is_checkpointed = seed >= FIRST_WIDE_SEED and seed % 10 in (1, 5)

    def _input(self, shape, learned=True, order=False):
        tensor = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        if order:
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        self.inputs.append(tensor)
        self.learned.append(learned and self.trains and self.random.random() < 0.8)
        self.values[name := f"x{len(self.inputs) - 1}"] = tensor.clone()
        return name

    def _step(self):
        choose, count = self.random.choice, len(self.inputs)
        names = [n for n in self.values if n[0] == "v" or n in ("x0", "x1")]
        a = choose(names[-2:] if self.random.random() < 0.75 else names)
        shape = self.values[a].shape
        b = choose([n for n in names if self.values[n].shape == shape])
        kinds = [UNARY, BINARY, BINARY, NORMS, VIEWS, VIEWS, IDIOMS]
        kinds += [RESPELLED] * 3 * (self.seed >= FIRST_RESPELLED_SEED)
        if self.seed >= FIRST_WIDE_SEED:  # Most of these calls fail, and are drawn again.
            kinds += [
                GRADIENT_SHARERS,
                *[[f"{choose(torchs_functions())}({choose(ARGUMENTS)})"]] * 16,
            ]
        text = choose(choose(kinds + [UPDATES] * (self.random.random() < 0.6)))
        rank, channels = len(shape), shape[min(1, len(shape) - 1)]
        new = {
            "p": lambda: self._input([n if self.random.random() < 0.5 else 1 for n in shape]),
            "t": lambda: self._input(shape[-2:], learned=False),
            "w": lambda: self._input(shape[-1:]),
            "m": lambda: self._input((shape[-1], shape[-1])),
            "c": lambda: self._input((channels,)),
            "k": lambda: self._input((channels, channels, 1, 1)),
        }
        fields = {key: make() for key, make in new.items() if f"{{{key}}}" in text}
        axes = {key: self.random.randrange(-rank, rank) for key in "de"}
        self.lines.append(f"v{len(self.lines)} = {text.format(a=a, b=b, **fields, **axes)}")
        if not self._runs():
            self.lines.pop()
            del self.inputs[count:], self.learned[count:]
            self.values = {n: v for n, v in self.values.items() if n not in fields.values()}

    def _runs(self):
        self.results = [f"v{place}" for place in range(len(self.lines))]
        try:
            with warnings.catch_warnings(action="error"):
                found, _, gradients = self.run(self.function(), torch.float64)
        except Exception:
            return False
        last = found[-1]
        if last.dtype != torch.float64 or last.layout != torch.strided:
            return False
        if not all(each is None or (each.abs() < 1e4).all() for each in gradients):
            return False
        if not 1 < last.numel() < 4000 or last.ndim > 5 or not last.abs().max() < 50:
            return False
        self.values |= dict(zip(self.results, found, strict=True))
        return True

    @property
    def text(self):
        arguments = ", ".join(f"x{place}" for place in range(len(self.inputs)))
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "\n    ".join([f"def program({arguments}):", *body])

    def function(self):
        exec(self.text, namespace := dict(globals()))
        return namespace["program"]

    def run(self, function, dtype, device="cpu"):
        """Gives the results, the inputs as they are afterwards, and the gradients.

        Two steps add to the gradients, which include those of the second step's results.
        """
        leaves = [
            each.to(torch.bfloat16).to(device, dtype).requires_grad_(learned)
            for each, learned in zip(self.inputs, self.learned, strict=True)
        ]
        generator, cotangents = torch.Generator().manual_seed(0), []

        def step(*leaves):
            given = [each if self.passes_leaves else each.clone() for each in leaves]
            for each in given:  # A model's width is fixed, however its other sizes vary.
                torch._dynamo.mark_static(each, each.ndim - 1)
            return function(*given), given

        if self.is_checkpointed:
            step = functools.partial(checkpoint, step, use_reentrant=False)
        for _ in range(2):
            results, given = step(*leaves)
            learned = [y for y in results if y.requires_grad]
            for y in learned:
                y.retain_grad()
            seeds = [torch.randn(y.shape, generator=generator).to(y) for y in learned]
            cotangents += seeds
            torch.autograd.backward(learned, seeds)
        return results, given, [*(each.grad for each in (*leaves, *learned)), *cotangents]


class Backend:
    """Records what is fused, and the latest graph's code."""

    def __init__(self):
        self.fused, self.left, self.graphs = [], [], 0

    def __call__(self, module, inputs):
        key_dropouts(module)
        run, fused, left = rewrite(module)
        self.fused, self.left, self.graphs = self.fused + fused, self.left + left, self.graphs + 1
        self.code = module.code
        return run


def assert_close(found, expected, tolerance, scale=0.0):
    """In the L2 norm, and element by element."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert found.shape == expected.shape
    largest = max(expected.abs().max(), scale)
    assert (found - expected).abs().max() <= 10 * tolerance * largest
    assert (found - expected).norm() <= tolerance * max(
        expected.norm(), scale * found.numel() ** 0.5
    )


def noise(shapes, device="cpu", dtype=torch.float32, learned=True):
    generator = torch.Generator().manual_seed(0)
    found = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    return [each.to(device, dtype).requires_grad_(learned) for each in found]


def with_gradients(function, given):
    results = function(*given)
    results = results if isinstance(results, tuple) else (results,)
    if not results[0].requires_grad:
        return results
    seeds = [noise([y.shape], y.device, y.dtype, False)[0] for y in results]
    return (*results, *torch.autograd.grad(results, given, seeds))


def check(function, shapes, device="cpu", learned=True, backend=None, **options):
    backend = backend or Backend()
    compiled = torch.compile(function, backend=backend, fullgraph=True, **options)
    found = with_gradients(compiled, noise(shapes, device, learned=learned))
    expected = with_gradients(function, noise(shapes, "cpu", torch.float64, learned))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-5 if device == "cpu" else 2e-5)
    return backend


def check_both_kernels(emulator, function, shapes):
    before = len(emulator.launches)
    check(function, shapes)
    assert len(emulator.launches) >= before + 2


def sharing(tensors):
    addresses = [each.untyped_storage().data_ptr() for each in tensors]
    return [addresses.index(each) for each in addresses]


def overlap(tensors, places):
    a, b = (tensors[place] for place in places)
    return a is not None and b is not None and sharing([a, b]) == [0, 0]


def long_strides(tensor):
    return [stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]


@contextlib.contextmanager
def showing(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


def check_program(seed, device, dtype=torch.float32, dynamic=False, backend=None):
    """Against eager in float64. Returns the number of regions."""
    program, backend = Program(seed), backend or Backend()
    with showing(program.text):
        compiled = torch.compile(program.function(), backend=backend, dynamic=dynamic)
        results, given, gradients = found = program.run(compiled, dtype, device)
        eager, eager_given, eager_gradients = program.run(program.function(), dtype, device)
        assert sharing([*results, *given]) == sharing([*eager, *eager_given])
        for ours, theirs in zip(results, eager, strict=True):
            assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
            assert long_strides(ours) == long_strides(theirs)
        for pair in combinations(range(len(gradients)), 2):
            assert not overlap(gradients, pair) or overlap(eager_gradients, pair)
        expected = program.run(program.function(), torch.float64)
        assert [each is None for each in gradients] == [each is None for each in expected[2]]
        tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        for ours, theirs in zip(chain(*found), chain(*expected), strict=True):
            if theirs is not None:
                assert_close(ours, theirs, tolerance, scale=1.0)
    return len(backend.fused)
