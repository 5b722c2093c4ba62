"""What a call would do on a GPU, worked out without doing it."""

import dataclasses
import html
import math
from collections.abc import Callable, Sequence
from typing import Any

from normcupy._base.dtypes import NUMPY_DTYPES
from normcupy._base.layout import Result, Shape, Spec, dense_strides
from normcupy._cuda import driver
from normcupy._cuda.device import H100
from normcupy._cuda.plan import Kernel
from normcupy._frameworks import registry
from normcupy._frameworks.base import Adapter, Outs
from normcupy._fuse.results import StandIn
from normcupy._fuse.state import array_names
from normcupy._ops import FUSED
from normcupy._ops.base import Arrays, Names, Op, by_name
from normcupy.autodiff._transforms import is_jax
from normcupy.formats import Format


@dataclasses.dataclass(frozen=True)
class Step:
    """One launch."""

    kernel: str
    blocks: int
    threads: int
    tiling: str


@dataclasses.dataclass
class Explanation:
    """What `explain` found. It prints as text, and shows as a table in a notebook."""

    device: str
    on_gpu: bool  # if not, the call would run on NumPy, and this is the plan for `device`
    steps: list[Step] = dataclasses.field(default_factory=list)
    bytes_moved: int = 0  # counts each input as read once and each result as written once
    scratch_bytes: int = 0
    # These are the operands whose layout forces a copy.
    copies: list[str] = dataclasses.field(default_factory=list)
    # These are the listings of fused functions, with both passes.
    formulas: list[str] = dataclasses.field(default_factory=list)
    _kernels: list[Kernel] = dataclasses.field(default_factory=list, compare=False)

    def cuda(self) -> str:
        """The code that was generated for these launches."""
        generated = (f"// {k.name}\n{k.formula}" for k in self._kernels if k.formula)
        return "\n\n".join(dict.fromkeys(generated))

    def _heading(self) -> str:
        return f"On {self.device}" + (
            "" if self.on_gpu else " (host arrays themselves run on NumPy)"
        )

    def _totals(self) -> str:
        copies = f"Copies forced by layout: {', '.join(self.copies) or 'none'}."
        return f"Moves {self.bytes_moved:,} bytes, with {self.scratch_bytes:,} of scratch. {copies}"

    def __repr__(self) -> str:
        steps = [f"  {s.kernel}: {s.blocks} x {s.threads} threads; {s.tiling}" for s in self.steps]
        plan = [f"{self._heading()}:", *(steps or ["  no launch"]), self._totals()]
        return "\n".join([*self.formulas, *plan])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[Any]) -> str:
            return (
                f"<tr>{''.join(f'<{tag}>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>"
            )

        header = row("th", [field.name for field in dataclasses.fields(Step)])
        rows = "".join(row("td", dataclasses.astuple(step)) for step in self.steps)
        caption = f"<caption>{html.escape(self._heading())}</caption>"
        formulas = "".join(f"<pre>{html.escape(each)}</pre>" for each in self.formulas)
        return (
            f"{formulas}<table>{caption}{header}{rows}</table><p>{html.escape(self._totals())}</p>"
        )


@dataclasses.dataclass
class _FakeArray(StandIn):
    """An array's layout with no memory. An op on it adds to the explanation and runs nothing."""

    spec: Spec
    ordinal: int | None
    explanation: Explanation
    framework: str = "numpy"

    shape = property(lambda self: self.spec.shape)
    ndim = property(lambda self: self.spec.ndim)
    dtype = property(lambda self: NUMPY_DTYPES[self.spec.dtype])

    # Our torch modules ask a tensor for these.
    is_nested = False
    is_cuda = property(lambda self: self.ordinal is not None)

    def stride(self, axis: int) -> int:
        return self.spec.strides[axis]

    def contiguous(self) -> "_FakeArray":
        dense = self.spec._replace(strides=dense_strides(self.spec.shape))
        return dataclasses.replace(self, spec=dense)

    def reshape(self, shape: Shape) -> "_FakeArray":
        """A fused function only adds and drops axes of length 1."""
        own = iter([s for n, s in zip(self.shape, self.spec.strides, strict=True) if n != 1])
        strides = tuple(0 if n == 1 else next(own) for n in shape)
        return dataclasses.replace(self, spec=self.spec._replace(shape=shape, strides=strides))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"explain follows only normcupy's own ops, and .{name} is not one")


def _stored_bytes(spec: Spec) -> int:
    distinct = (
        n if stride or not n else 1 for n, stride in zip(spec.shape, spec.strides, strict=True)
    )
    return math.prod(distinct) * spec.itemsize


class _FakeAdapter(Adapter):
    takes_any_array = True

    def product(self, x: Any, weight: Any, bias: Any, dtype: str) -> Any:
        x = x if isinstance(x, _FakeArray) else _fake("x", x, weight.explanation)
        x.explanation.steps.append(Step("matrix product", 0, 0, "the framework's own"))
        return dataclasses.replace(x, spec=Result((*x.shape[:-1], weight.shape[0]), dtype).spec())

    def check_outs(self, op: Op, results: Sequence[Any], outs: Arrays) -> None:
        """Nothing is written, so an overlap does no harm."""

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        given = by_name(op.slots, (*arrays, *(outs or ())))
        explanation = next(a.explanation for a in given.values() if isinstance(a, _FakeArray))
        fakes = {name: _fake(name, array, explanation) for name, array in given.items()}
        specs = {name: fake.spec for name, fake in fakes.items()}
        specs |= {name: r.spec() for name, r in op.fresh_results(specs, options, wanted).items()}
        ordinal = fakes["x"].ordinal
        device = H100 if ordinal is None else driver.device_facts(ordinal)
        plan = op.plan(specs, options, device)

        explanation.device, explanation.on_gpu = device.name, ordinal is not None
        explanation.steps += [
            Step(s.kernel.name, s.blocks, s.threads, s.summary) for s in plan.launches
        ]
        explanation._kernels += [launch.kernel for launch in plan.launches]
        if op is FUSED and plan.launches:
            explanation.formulas.append(FUSED.listing(specs, options, array_names.get()))
        if plan.launches or plan.fills:
            explanation.bytes_moved += sum(map(_stored_bytes, specs.values()))
        explanation.scratch_bytes = max(explanation.scratch_bytes, plan.scratch_bytes)
        explanation.copies += plan.copied
        return [
            dataclasses.replace(fakes["x"], spec=specs[n]) if n in specs else None
            for n in op.outputs
        ]


def _fake(name: str, value: Any, explanation: Explanation) -> Any:
    if isinstance(value, Format):
        fields = {field: _fake(field, each, explanation) for field, each in vars(value).items()}
        return dataclasses.replace(value, **fields)
    if isinstance(value, type) or not any(hasattr(value, p) for p, _ in registry.PROTOCOLS):
        return value
    adapter = registry.adapter_for(name, value)
    return _FakeArray(*adapter.layout(name, value), explanation, adapter.framework)


def _trace_in_jax(call: Callable[[], Any], first: _FakeArray) -> None:
    """Explains a call by having JAX trace it, which runs nothing. Flax's layers take only JAX's own
    arrays."""
    import jax

    from normcupy._frameworks.jax.adapter import watcher

    def watch(op: Op, arrays: Sequence[Any], *rest: Any) -> list[Any]:
        fakes = [_fake("an argument", array, first.explanation) for array in arrays]
        fakes[0] = dataclasses.replace(fakes[0], ordinal=first.ordinal)  # a tracer has no device
        return _FakeAdapter().call(op, fakes, *rest)

    token = watcher.set(watch)
    try:
        with jax.disable_jit():  # a function that is compiled already would not be traced again
            jax.eval_shape(call)
    finally:
        watcher.reset(token)


def explain(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Shows the kernels that `fn(*args, **options)` would launch, and runs none.

    `fn` is one of normcupy's functions or layers, a fused function, or a function that only chains
    them. For host arrays the plan is an H100's.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> plan = nc.explain(nc.rms_norm, np.ones((1024, 4096), "float16"))
        >>> len(plan.steps), plan.bytes_moved
        (1, 16777216)
    """
    explanation = Explanation(H100.name, on_gpu=False)
    if args and is_jax(args[0]):
        _trace_in_jax(lambda: fn(*args, **options), _fake("x", args[0], explanation))
        return explanation
    fn(
        *(_fake(f"argument {i + 1}", value, explanation) for i, value in enumerate(args)),
        **{name: _fake(name, value, explanation) for name, value in options.items()},
    )
    return explanation


registry.register(_FakeArray, _FakeAdapter())
