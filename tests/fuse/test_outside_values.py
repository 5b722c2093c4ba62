"""What a fused function reads from outside takes effect at the next call."""

import collections
import dataclasses
import functools
import itertools
import math
import os
import random
import sys
import types

import jax
import numpy as np
import pytest
import torch

import normcupy as nc
from normcupy._frameworks.torch import private

pytestmark = pytest.mark.no_gpu
Rates = collections.namedtuple("Rates", "first second")
NUMBERS = itertools.count()
X = np.array([1, 2], np.float32)

# Each case defines f, and `change(value)`, after which f(x) is x * value.
CASES = {
    "global": "def f(x): return x * rate\ndef change(v): globals()['rate'] = v",
    "item": "c = {'a': [0]}\ndef f(x): return x * c['a'][0]\ndef change(v): c['a'][0] = v",
    "replaced dict": "def f(x): return x * c['a']\ndef change(v): globals()['c'] = {'a': v}",
    "computed key": "c, k = {}, 'a'\ndef f(x): return x * c[k]\ndef change(v): c[k] = v",
    "get": "c = {}\ndef f(x): return x * c.get('a', 0)\ndef change(v): c['a'] = v",
    "get, passed on": "c = {}\ndef f(x): return x * [*map(c.get, 'ab')][0]\n"
    "def change(v): c['a'] = v",
    "alias": "c = types.SimpleNamespace()\ndef f(x):\n d = c\n return x * d.a\n"
    "def change(v): c.a = v",
    "either": "c, d = {}, {'a': 9}\ndef f(x): return x * (c if x.ndim else d)['a']\n"
    "def change(v): c['a'] = v",
    "last": "c = []\ndef f(x): return x * c[-1]\nchange = c.append",
    "comprehension": "c = [0]\ndef f(x): return [x * n for n in c][0]\ndef change(v): c[0] = v",
    "closure": "def make():\n a = 0\n def change(v):\n  nonlocal a\n  a = v\n"
    " return lambda x: x * a, change\nf, change = make()",
    "module": "m = types.ModuleType('m')\ndef f(x): return x * m.a\ndef change(v): m.a = v",
    "class": "class C: a = 0\nc = C()\ndef g(c): return c.a\ndef f(x): return x * g(c)\n"
    "def change(v): C.a = v",
    "slots": "@dataclasses.dataclass(slots=True)\nclass C: a: float = 0\nc = C()\n"
    "def f(x, c=c): return x * c.a\ndef change(v): c.a = v",
    "property": "class C:\n a = property(lambda s: s.b * 1)\nc = C()\ndef f(x): return x * c.a\n"
    "def change(v): c.b = v",
    "method": "class C(torch.nn.Linear):\n def g(self, x): return x * self.a\nc = C(1, 1)\n"
    "f = c.g\ndef change(v): c.a = v",
    "callable": "class C:\n def __call__(self, x): return x * self.a\nc = C()\n"
    "def f(x): return c(x)\ndef change(v): c.a = v",
    "default": "def f(x, a=0): return x * a\ndef change(v): f.__defaults__ = (v,)",
    "keyword default": "def f(x, *, a=0): return x * a\ndef change(v): f.__kwdefaults__['a'] = v",
    "partial": "c = {}\nf = functools.partial(lambda c, x: x * c['a'], c)\n"
    "def change(v): c['a'] = v",
    "partial's namespace": "c = types.SimpleNamespace()\n"
    "f = functools.partial(lambda c, x: x * c.a, c)\ndef change(v): c.a = v",
    "partial's rest": "c = {}\nf = functools.partial(lambda *a: a[1] * a[0]['a'], c)\n"
    "def change(v): c['a'] = v",
    "helper's global": "def g(x): return x * rate\ndef f(x): return g(x)\n"
    "def change(v): globals()['rate'] = v",
    "fused helper": "g = nc.fuse(lambda x: x * rate)\ndef f(x): return g(x)\n"
    "def change(v): globals()['rate'] = v",
    "new helper": "def f(x): return g(x)\ndef change(v): globals()['g'] = lambda x: x * v",
    "new code": "def g(x): pass\ndef f(x): return g(x)\n"
    "def change(v): g.__code__ = eval(f'lambda x: x * {v}').__code__",
    "order": "c = {}\ndef f(x): return x * [*c.values()][-1]\n"
    "def change(v): c[repr(v)] = c.pop(repr(v), v)",
    "key": "class C: a = 0\nk = C()\nc = {k: 1}\ndef f(x): return x * [*c][0].a\n"
    "def change(v): k.a = v",
    "enum": "import enum\nclass C(enum.Enum):\n A = 1\n def a(self): return rate\n"
    "def f(x, c=C.A): return x * c.a()\ndef change(v): globals()['rate'] = v",
    "function's attribute": "def g(): pass\ndef f(x): return x * getattr(g, 'a', 1)\n"
    "def change(v): g.a = v",
    "hidden member": "class C: a = 0\nc = C()\ndef f(x): return x * [c][0].a\n"
    "def change(v): c.a = v",
    "computed name": "class C: pass\nc, n = C(), 'a'\nfind = getattr\n"
    "def f(x): return x * find(c, n + 'b')\ndef change(v): c.ab = v",
    "getter": "import operator\nclass C: pass\nc, g = C(), operator.attrgetter('a')\n"
    "def f(x): return x * g(c)\ndef change(v): c.a = v",
    "caller's argument": "import operator\nc = [0]\ng = operator.methodcaller('__add__', c)\n"
    "def f(x): return x * g([])[0]\ndef change(v): c[0] = v",
    "factory": "c = collections.defaultdict(lambda: rate)\ndef f(x): return x * c.copy()[0]\n"
    "def change(v): globals()['rate'] = v",
    "fields": "@dataclasses.dataclass\nclass C: a: float = 0\nc = C()\n"
    "def f(x): return x * dataclasses.astuple(c)[0]\ndef change(v): c.a = v",
    "new class": "class C: pass\nc = C()\ndef f(x): return x * [c][0].a\n"
    "def change(v): c.__class__ = type('D', (), {'a': v})",
    "metaclass": "class M(type): pass\nclass C(metaclass=M): pass\n"
    "def f(x): return x * [C][0].a\ndef change(v): M.a = v",
    "outer key": "def make(c, n):\n def change(v):\n  nonlocal n\n  c.append(v)\n  n += 1\n"
    " return lambda x: x * c[n], change\nf, change = make([], -1)",
    "shadowed builtin": "def f(x): return abs(x)\n"
    "def change(v): globals()['abs'] = lambda x: x * v",
}
UNGUARDED = {
    "array": "c = np.zeros(1, 'f4')\ndef f(x): return x * c[0]\ndef change(v): c[0] = v",
    "tensor": "c = torch.zeros(())\ndef f(x): return x * float(c)\nchange = c.fill_",
    "deque": "c = collections.deque()\ndef f(x): return x * c[-1]\nchange = c.append",
    "large": "c = [0] * 999\ndef f(x): return x * [*c][700]\ndef change(v): c[700] = v",
    "record": "c = np.zeros(1, [('a', 'f4')])[0]\ndef f(x): return x * c['a']\n"
    "def change(v): c['a'] = v",
    "dispatch": "g = functools.singledispatch(lambda n: 0)\ndef f(x): return x * g(1)\n"
    "def change(v): g.register(int, lambda n: v)",
    "cached object": "g = functools.cache(dict)\ndef f(x): return x * g()['a']\n"
    "def change(v): g()['a'] = v",
    "number's attribute": "class C(float): pass\nc = C()\ndef f(x): return x * [c][0].a\n"
    "def change(v): c.a = v",
    "ufunc": "g = np.frompyfunc(lambda n: rate, 1, 1)\ndef f(x): return x * g(1)\n"
    "def change(v): globals()['rate'] = v",
    "globals": "def f(x): return x * globals()['a']\ndef change(v): globals()['a'] = v",
}


def defined(source):
    """Dynamo finds a function's globals by importing their module."""
    name, modules = f"case{next(NUMBERS)}", (collections, dataclasses, functools, torch, types)
    names = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    names |= {"nc": nc, "np": np, **{each.__name__: each for each in modules}}
    exec(source, names)
    return names["f"], names["change"]


@pytest.mark.parametrize("name", CASES | UNGUARDED)
def test_a_change_takes_effect(name):
    f, change = defined((CASES | UNGUARDED)[name])
    fused = nc.fuse(f)
    for value in (2.0, 2.0, 3.0, -0.0, 0.0, 2.0, 5, math.pi):
        change(value)
        assert fused(X).tobytes() == (X * value).tobytes()


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_traced_again_until_a_change(name, monkeypatch):
    f, change = defined(CASES[name])
    change(2.0)
    fused = nc.fuse(f)
    fused(X)
    monkeypatch.delattr("normcupy._fuse.function.trace")
    assert fused(X).tolist() == [2, 4]


def test_a_schedule_makes_no_new_kernel():
    config = {"rate": 0.0, "step": 0}

    @nc.fuse
    def update(p, g):
        correction = math.sqrt(1 - 0.999 ** config["step"])
        return p - config["rate"] * g / 2 * correction + nc.rms_norm(g, eps=config["rate"])

    kernels = set()
    for step in range(1, 12):
        config |= {"rate": 1 / step, "step": step}
        kernels.add(nc.explain(update, X, X).cuda())
    assert len(kernels) == 1


def test_a_default_that_keeps_changing_is_passed_at_launch():
    f, change = defined(CASES["default"])
    fused, kernels = nc.fuse(f), set()
    for step in range(1, 6):
        change(1 / step)
        kernels.add(nc.explain(fused, X).cuda())
    assert len(kernels) == 2


def test_a_function_that_is_an_argument_is_followed():
    f, change = defined(CASES["global"])
    fused = nc.fuse(lambda x, f: f(x))
    for value in (2.0, 3.0):
        change(value)
        assert fused(X, f).tolist() == [value, 2 * value]


def test_state_that_the_function_changes_or_cannot_compare(monkeypatch):
    state, counter = {"sign": 1}, itertools.count()

    def toggling(x):
        state["sign"] *= -1
        return x * state["sign"]

    def importing(x):
        import sys

        return x * sys.rate

    toggling, importing = nc.fuse(toggling), nc.fuse(importing)
    counting = nc.fuse(lambda x, axis: x.sum(axis, keepdims=True) * next(counter))
    reading = nc.fuse(lambda x: x * float(os.environ.get("RATE")))
    assert [toggling(X)[0] for _ in range(4)] == [-1, 1, -1, 1]
    assert [counting(X, 0)[0] for _ in range(3)] == [0, 3, 6]
    for value in (2, 3):
        monkeypatch.setenv("RATE", str(value))
        monkeypatch.setattr(sys, "rate", value, raising=False)
        assert reading(X)[0] == importing(X)[0] == value
    for noisy in (lambda x: x * random.random(), lambda x: x * np.random.rand()):
        fused = nc.fuse(noisy)
        assert len({fused(X)[0] for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "body",
    [
        "c['n'] += 1; n = c['n']",
        "global count; count += 1; n = count",
        "seen.append(0); n = len(seen)",
        "n = queue.pop()",
    ],
)
def test_a_function_that_writes_outside_runs_once_for_a_call(body):
    f, _ = defined(
        "c, count, seen, queue, change = {'n': 0}, 0, [], [*range(9, 0, -1)], None\n"
        f"def f(x, axis, k):\n {body}\n return x.sum(axis, keepdims=True) * k * n"
    )
    fused = nc.fuse(f)
    assert [fused(X, 0, 2.0)[0] for _ in range(3)] == [6, 12, 18]


def test_a_cache_that_is_cleared():
    rate = 2

    @functools.lru_cache
    def cached():
        return rate

    fused, found = nc.fuse(lambda x: x * cached()), []
    for rate in (2, 3):  # noqa: B007
        found.append(fused(X)[0])
    cached.cache_clear()
    assert [*found, fused(X)[0]] == [2, 2, 3]


def test_a_property_that_writes_runs_once_for_a_call():
    class Clock:
        ticks = 0

        @property
        def tick(self):
            self.ticks += 1
            return self.ticks

    clock = Clock()
    fused = nc.fuse(lambda x: x * clock.tick)
    assert [fused(X)[0] for _ in range(3)] == [1, 2, 3]


def test_a_file_that_numpy_reads(tmp_path):
    path = str(tmp_path / "rate.npy")
    fused = nc.fuse(lambda x: x * float(np.load(path)))
    for value in (2, 3):
        np.save(path, value)
        assert fused(X)[0] == value


@pytest.mark.parametrize(
    ("module", "read", "context"),
    [
        (torch, lambda m: m.is_grad_enabled(), torch.set_grad_enabled),
        (jax, lambda m: m.config.jax_debug_nans, jax.debug_nans),
    ],
)
def test_a_frameworks_state_behind_an_alias(module, read, context):
    fused = nc.fuse(lambda x: x * (2 if read(module) else 3))
    for is_on in (True, False, True):
        with context(is_on):
            assert fused(X)[0] == (2 if is_on else 3)


def test_a_dtype_behind_an_alias_is_traced_once(monkeypatch):
    name = "float16"
    fused = nc.fuse(lambda x: x.astype(getattr(torch, name)))
    fused(torch.ones(2))
    monkeypatch.delattr("normcupy._fuse.function.trace")
    assert fused(torch.ones(2)).dtype == torch.float16


def test_a_variable_among_the_builtins_is_followed(monkeypatch):
    fused = nc.fuse(defined("def f(x): return x * shared_rate\nchange = None")[0])
    for value in (2, 3):
        monkeypatch.setattr("builtins.shared_rate", value, raising=False)
        assert fused(X)[0] == value


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


@pytest.mark.parametrize("name", ["global", "closure", "method", "new helper", "tensor"])
def test_torch_compile_follows_a_change(name):
    f, change = defined((CASES | UNGUARDED)[name])
    fused, x = nc.fuse(f), torch.ones(2)
    function = compiled(lambda x: fused(x + 1), fullgraph=name in CASES)
    for value in (2.0, 2.0, 3.0, 2.0):
        change(value)
        assert function(x).tolist() == [2 * value] * 2


def test_torch_compile_keeps_its_graph_until_a_change():
    f, change = defined(CASES["item"])
    change(2.0)
    function = compiled(nc.fuse(f), fullgraph=True)
    function(torch.ones(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(torch.ones(2)).tolist() == [2, 2]


def test_torch_compile_stops_compiling_for_a_schedule():
    f, change = defined(CASES["item"])
    fused = nc.fuse(f)
    function = compiled(lambda x: fused(x + 1) + 1)
    for step in range(12):
        change(step + 0.5)
        with torch.compiler.set_stance("fail_on_recompile" if step > 4 else "default"):
            assert function(torch.ones(2)).tolist() == [2 * step + 2] * 2


@pytest.mark.parametrize(
    "source",
    [
        *(CASES[name] for name in ("item", "closure", "method", "alias", "callable", "get")),
        "def f(x): return x * rate\ndef change(v):\n global rate\n rate = v",
    ],
)
def test_a_change_inside_the_compiled_code(source):
    def step(x):
        change(3.0)
        return fused(x)

    f, change = defined(source)
    change(2.0)
    fused = nc.fuse(f)
    assert compiled(step)(torch.ones(2)).tolist() == [3, 3]


@pytest.mark.parametrize("place", range(len(private.TRANSLATOR_NAMES)))
def test_a_torch_without_a_name_of_dynamos_runs_it_between_graphs(place, monkeypatch):
    def step(x):
        change(3.0)
        return fused(x + 1)

    names = [*private.TRANSLATOR_NAMES]
    names[place] += "_that_is_gone"
    monkeypatch.setattr(private, "TRANSLATOR_NAMES", names)
    f, change = defined(CASES["item"])
    change(2.0)
    fused = nc.fuse(f)
    assert compiled(step)(torch.ones(2)).tolist() == [6, 6]
    with pytest.raises(Exception, match="allow a break in the graph"):
        compiled(fused, fullgraph=True)(torch.ones(2))


def test_torch_compile_passes_a_named_tuple():
    fused = nc.fuse(lambda x, rates: x * rates.second)
    function = compiled(lambda x: fused(x, Rates(2.0, 3.0)), fullgraph=True)
    assert function(torch.ones(2)).tolist() == [3, 3]


def test_jax_fixes_a_value_when_it_traces_as_for_the_plain_function():
    f, change = defined(CASES["item"])
    fused, x = nc.fuse(f), jax.numpy.ones(2)
    found = {each: [] for each in (jax.jit(fused), jax.jit(f))}
    for value, given in ((2.0, x), (3.0, x), (4.0, x[:1])):
        change(value)
        assert fused(given)[0] == value
        for function, results in found.items():
            results.append(float(function(given)[0]))
    assert [*found.values()] == [[2, 2, 4]] * 2
