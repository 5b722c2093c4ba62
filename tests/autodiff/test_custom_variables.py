"""What a custom_vjp's fwd and bwd both read must not change between them. All else may."""

import sys
import textwrap
import time
import types

import numpy as np
import pytest

import normcupy as nc

X = np.ones(2)
PRELUDE = """
import collections, contextvars, dataclasses, functools, logging, os, threading, types, weakref
import numpy as np
class C: pass
def module(source):
    made = types.ModuleType("other")
    exec(source, vars(made))
    return made
"""
DEEP = "['a']" * 12

# Each case has its setup, an expression that is 2, and a statement after which it is not.
CHANGES = {
    "slots": ("class S: __slots__ = ('a',)\nc = S(); c.a = 2", "c.a", "c.a = 5"),
    "slots, whole": ("class S: __slots__ = ('a',)\nc = S(); c.a = 2", "[c][0].a", "c.a = 5"),
    "late item": ("c = [2] * 100", "c[90]", "c[90] = 5"),
    "computed item": ("c, n = [2] * 2000, 900", "c[n + n]", "c[1800] = 5"),
    "defaultdict": ("c = collections.defaultdict(int, a=2)", "len(c) + 1", "c[1] = 3"),
    "length": ("c = [1, 1]", "sum(c)", "c.append(3)"),
    "new key": ("c = {}", "c.get('a', 2)", "c['a'] = 5"),
    "values": ("c = {1: 2}", "sum(c.values())", "c[2] = 3"),
    "other module": ("m = module('a = 2\\ndef g(): return a')", "m.g()", "m.a = 5"),
    "module, whole": ("m = module('a = 2')", "[m][0].a", "m.a = 5"),
    "deep": (
        "c = 2\nfor _ in range(12): c = {'a': c}\ndef g(c): return c" + DEEP,
        "g(c)",
        f"c{DEEP} = 5",
    ),
    "class": ("C.a = 2; c = C()", "[c][0].a", "C.a = 5"),
    "hidden member": ("C.a = 2; c = C()", "[c][0].a", "c.a = 5"),
    "getattr": ("c = C(); c.ab = 2; n = 'a'", "getattr(c, n + 'b')", "c.ab = 5"),
    "property": ("C.a = property(lambda s: s.b * 1); c = C(); c.b = 2", "c.a", "c.b = 5"),
    "callable": ("C.__call__ = lambda s: s.b; c = C(); c.b = 2", "c()", "c.b = 5"),
    "default": ("def g(a=[2]): return a[0]", "g()", "g.__defaults__[0][0] = 5"),
    "partial": ("c = [2]; g = functools.partial(sum, c)", "g()", "c[0] = 5"),
    "string": ("mode = 'a'", "(2 if mode == 'a' else 5)", "mode = 'b'"),
    "None": ("a = None", "(a or 2)", "a = 5"),
    "new helper": ("g = lambda: 2", "g()", "g = lambda: 5"),
    "array in a tuple": ("c = (np.full(2, 2.0),)", "[*c][0]", "c[0][1] = 5"),
    "view": ("w = np.full(2, 2.0)", "w.T", "w[1] = 5"),
    "records": ("w = np.array([(2, 0, 0)], 'f8,f8,f8')", "w['f0']", "w['f0'] = 5"),
    "sparse": (
        "import scipy.sparse\nc = scipy.sparse.csr_array(np.eye(2))",
        "(c @ np.full(2, 2.0))",
        "c.data *= 2",
    ),
    "deque": ("c = collections.deque([2])", "c[0]", "c[0] = 5"),
    "mapping": ("c = collections.UserDict(a=2)", "c.get('a')", "c['a'] = 5"),
    "context": ("c = contextvars.ContextVar('c')", "c.get(2)", "c.set(5)"),
    "thread's": ("c = threading.local(); c.a = 2", "[c][0].a", "c.a = 5"),
    "weak": ("c = C(); c.a = 2; r = weakref.ref(c)", "r().a", "c.a = 5"),
    "cache": ("a = 2; g = functools.cache(lambda: a)", "g()", "a = 5; g.cache_clear()"),
    "cached": ("g = functools.lru_cache(lambda: {'a': 2})", "g()['a']", "g()['a'] = 5"),
}
HARMLESS = {
    "other item": ("c = [2] * 100", "c[90]", "c[3] = 5"),
    "other key": ("c = {'a': 2, 'step': 0}", "c.get('a', 1)", "c['step'] = c['new'] = 1"),
    "other attribute": ("c = C(); c.a, c.step = 2, 0", "[c][0].a", "c.step = c.new = 1"),
    "equal number": ("a = 2.0", "a", "a = a + 0"),
    "elements": ("w = np.zeros(2)", "w.shape[0]", "w += 1"),
    "growing cache": (
        "c = {}\ndef g(n):\n if n not in c: c[n, 0] = 2\n return c[n, 0]",
        "g(0)",
        "g(1)",
    ),
    "cleared cache": ("g = functools.lru_cache(1)(lambda n: 2)", "g(0)", "g(1); g.cache_clear()"),
    "library": ("log = logging.getLogger()", "(log.debug('') or 2)", "logging.getLogger('new')"),
}


def defined(setup, fwd, bwd):
    scope = {"__name__": "rules"}
    exec(PRELUDE + textwrap.dedent(setup), scope)
    scaled = nc.custom_vjp(lambda x: x)
    scaled.defvjp(*eval(f"lambda x: (x * {fwd}, None), lambda _, dy: (dy * {bwd},)", scope))
    return scaled, scope


def pullback_of(function):
    pullback = nc.vjp(lambda x: function(x).sum(), X)[1]
    return lambda: pullback(1.0)[0].tolist()


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_refused(name):
    setup, read, change = CHANGES[name]
    scaled, scope = defined(setup, read, read)
    gradient = pullback_of(scaled)
    assert gradient() == [2, 2]
    exec(change, scope)
    with pytest.raises(RuntimeError, match="changed since fwd"):
        gradient()


@pytest.mark.parametrize("name", HARMLESS)
def test_another_change_is_allowed(name):
    setup, read, change = HARMLESS[name]
    scaled, scope = defined(setup, read, read)
    gradient = pullback_of(scaled)
    exec(change, scope)
    assert gradient() == [2, 2]


@pytest.mark.parametrize(
    ("setup", "reads", "change"),
    [
        (CHANGES["other module"][0], ("m.g()", "m.a"), "m.a = 5"),
        (CHANGES["property"][0], ("c.a", "c.b"), "c.b = 5"),
        (CHANGES["class"][0], ("C.a", "c.a"), "C.a = 5"),
        ("c = [0, 2]", ("sum(c)", "c[1]"), "c[1] = 5"),
        ("c = [0] * 99 + [2]", ("sum(c)", "c[99]"), "c[99] = 5"),
        ("c = dict.fromkeys(range(99), 2)", ("max(c.values())", "c[7]"), "c[7] = 5"),
        ("w = np.full(2, 2.0); v = w[::-1]", ("w", "v"), "w += 1"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_variable_that_each_reaches_in_its_own_way(setup, reads, change, order):
    scaled, scope = defined(setup, *reads[::order])
    gradient = pullback_of(scaled)
    exec(change, scope)
    with pytest.raises(RuntimeError, match="changed since fwd"):
        gradient()


@pytest.mark.parametrize("store", ["global w; w = x", "w[...] = x"])
def test_a_second_call_that_overwrites_what_fwd_left_for_bwd_is_refused(store):
    scope = {"w": np.zeros(2)}
    exec(f"def fwd(x):\n {store}\n return x * x, None\nbwd = lambda _, g: (2 * w * g,)", scope)
    square = nc.custom_vjp(lambda x: x * x)
    square.defvjp(scope["fwd"], scope["bwd"])
    assert pullback_of(square)() == [2, 2]
    with pytest.raises(RuntimeError, match="changed since fwd"):
        pullback_of(lambda x: square(square(x) + 1))()


def test_a_value_that_another_bwd_changes_is_refused():
    scaled, scope = defined("a = 2", "a", "a")
    meddling = nc.custom_vjp(lambda x: x)
    meddling.defvjp(lambda x: (x, None), lambda _, g: scope.update(a=5) or (g,))
    with pytest.raises(RuntimeError, match="changed since fwd"):
        pullback_of(lambda x: meddling(scaled(x)))()


def test_a_value_that_changes_between_two_calls_and_back_is_refused():
    scaled, scope = defined("a = 2", "a", "a")

    def f(x):
        x = scaled(x)
        scope["a"] = 5
        x = scaled(x)
        scope["a"] = 2
        return x

    with pytest.raises(RuntimeError, match="changed since fwd"):
        pullback_of(f)()


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_number_in_an_object_that_is_passed_or_saved(is_saved):
    box = types.SimpleNamespace(scale=2, gain=1)
    scaled = nc.custom_vjp(lambda box, x: x, nondiff_argnums=() if is_saved else (0,))

    def bwd(*given):
        return (None,) * is_saved + (given[-1] * given[0].scale * given[0].gain,)

    scaled.defvjp(lambda box, x: (x * box.scale, box if is_saved else None), bwd)
    gradient = pullback_of(lambda x: scaled(box, x))
    box.gain = 3  # Only bwd reads it.
    assert gradient() == [6, 6]
    box.scale = 5
    with pytest.raises(RuntimeError, match="changed since fwd"):
        gradient()


def test_each_may_count_its_calls_and_use_a_stack():
    counts, stats, stack = {"fwd": 0, "bwd": 0}, types.SimpleNamespace(fwd=0, bwd=0), []

    def fwd(x):
        counts["fwd"] += 1
        stats.fwd += 1
        stack.append(x)
        return x * x, time.time()

    def bwd(_, g):
        counts["bwd"] += 1
        stats.bwd += 1
        return (2 * stack.pop() * g,)

    square = nc.custom_vjp(lambda x: x * x)
    square.defvjp(fwd, bwd)
    assert pullback_of(lambda x: square(square(x) + 1))() == [8, 8]
    assert counts == vars(stats) == {"fwd": 2, "bwd": 2}


def square_with(setup, in_fwd, in_bwd):
    """Both statements may use x. `in_bwd` may replace it."""
    scope = {}
    fwd = f"def fwd(x):\n {in_fwd}\n return x * x, x"
    exec(f"{PRELUDE}\n{setup}\n{fwd}\ndef bwd(x, g):\n {in_bwd}\n return (2 * x * g,)", scope)
    square = nc.custom_vjp(lambda x: x * x)
    square.defvjp(scope["fwd"], scope["bwd"])
    return square


@pytest.mark.parametrize(
    ("setup", "store", "read"),
    [
        ("c = []", "c.append(x)", "c[-1]"),
        ("c = []", "c.extend([x])", "[*c][-1]"),
        ("c = []", "c.insert(len(c), x)", "c[-1]"),
        ("c = [None]", "c[0] = x", "c[-1]"),
        ("c = collections.deque()", "c.append(x)", "c[-1]"),
        ("c = set()", "c.add(float(x[0]))", "max(c)"),
    ],
)
def test_a_second_call_that_adds_to_what_bwd_reads_is_refused(setup, store, read):
    square = square_with(setup, store, f"x = {read}")
    assert pullback_of(square)() == [2, 2]
    with pytest.raises(RuntimeError, match="changed since fwd"):
        pullback_of(lambda x: square(square(x) + 1))()


@pytest.mark.parametrize(
    ("setup", "statement"),
    [
        ("collections.Counter()", "c[name] += 1"),
        ("{'fwd': 0, 'bwd': 0}", "c[name] = os.times()[4] + len(x)"),
        ("{'fwd': [], 'bwd': []}", "c[name].append(x)"),
        ("collections.defaultdict(list)", "c[name].append(x)"),
        ("collections.deque(maxlen=2)", "c.append(name)"),
        ("[]", "c.append(name)"),
        ("set()", "len(x) in c or c.add(len(x))"),
        ("{}", "c.setdefault(len(x), np.ones(len(x)))"),
        ("collections.defaultdict(lambda: np.ones(2))", "c[len(x)]"),
    ],
)
def test_a_helper_of_both_may_keep_a_log_or_a_cache(setup, statement):
    helper = f"c = {setup}\ndef note(name, x): {statement}"
    square = square_with(helper, "note('fwd', x)", "note('bwd', x)")
    gradient = nc.grad(lambda x: square(square(square(x)[:2])[:1]).sum())(np.ones(3))
    assert gradient.tolist() == [8, 0, 0]


@pytest.mark.parametrize(
    ("setup", "take"), [("[]", "pop(0)"), ("collections.deque()", "popleft()")]
)
def test_a_queue_may_lead_from_fwd_to_bwd(setup, take):
    square = square_with(f"c = {setup}", "c.append(x)", f"x = c.{take}")
    pullbacks = [nc.vjp(square, X * n)[1] for n in (1, 2, 3)]
    assert [pullback(X)[0][0] for pullback in pullbacks] == [2, 4, 6]


def test_a_layer_copies_only_its_own_weight(monkeypatch):
    weights, saved = [np.full(2, 2.0) for _ in range(5)], []
    layer = nc.custom_vjp(lambda n, x: x, nondiff_argnums=(0,))
    layer.defvjp(lambda n, x: (x * weights[n], None), lambda n, _, g: (g * weights[n],))
    monkeypatch.setattr(
        "normcupy.autodiff._tape.Tape._snapshot", lambda _, a: saved.append(a) or a + 0
    )
    gradient = pullback_of(lambda x: layer(3, layer(1, x)))
    assert [n for n, w in enumerate(weights) for each in saved if each is w] == [1, 3]
    assert gradient() == [4, 4]
    weights[3] += 1
    with pytest.raises(RuntimeError, match="changed since fwd"):
        gradient()


def test_a_module_that_is_imported_inside(monkeypatch):
    settings = types.ModuleType("settings_of_a_test")
    settings.scale = 2
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    setup = f"def g():\n from {settings.__name__} import scale\n return scale"
    gradient = pullback_of(defined(setup, "g()", "g()")[0])
    settings.scale = 5
    with pytest.raises(RuntimeError, match="changed since fwd"):
        gradient()


def test_stop_gradient_finds_a_value_at_any_depth():
    def f(x):
        box = x
        for _ in range(9):
            box = types.SimpleNamespace(inner=box)
        return nc.stop_gradient(box)

    with pytest.raises(TypeError, match="inside a SimpleNamespace"):
        nc.grad(f)(X)


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [False, True])
def test_a_captured_graph_gives_nan_for_a_changed_array_but_not_for_a_buffer(changes):
    import cupy

    x, w, buffer = (cupy.full(4, n, "float32") for n in (1, 2, 0))
    stream = cupy.cuda.Stream(non_blocking=True)

    def times_w(a):
        return cupy.multiply(a, w, out=buffer)

    scaled = nc.custom_vjp(times_w)
    scaled.defvjp(lambda x: (times_w(x), None), lambda _, g: (times_w(g),))

    def step(changes):
        y, pullback = nc.vjp(lambda x: scaled(scaled(x) + 1), x)
        cupy.add(w, float(changes), out=w)
        return pullback(cupy.ones_like(y))[0]

    cupy.cuda.Device().synchronize()
    with stream:
        step(False)
        stream.begin_capture()
        gradient = step(changes)
        graph = stream.end_capture()
        graph.launch(stream)
        stream.synchronize()
        np.testing.assert_array_equal(gradient.get(), [np.nan if changes else 4] * 4)
