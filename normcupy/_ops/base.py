"""What every op provides, and all that an adapter may know of one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from normcupy._cuda.device import Device
from normcupy._cuda.plan import Fill, Plan
from normcupy._dtypes import FLOATS, NUMPY_DTYPES, arithmetic_dtype
from normcupy._layout import Result, Shape, Spec
from normcupy._ops import stored
from normcupy.kernels._builder import Builder
from normcupy.kernels._pieces import plan_within_scratch, usual_scratch_limit
from normcupy.kernels._view import BufferView

Names = tuple[str, ...]
Specs = Mapping[str, Spec]
Arrays = Mapping[str, Any]
# How a binding runs an op on its own arrays: (op, inputs, options, wanted) -> results.
Run = Callable[["Op", Arrays, Any, Names], Arrays]

# The argument through which a caller may supply each result.
OUT_ARGUMENTS = {"y": "out", "total": "residual_out"}


class Op(ABC):
    """One pass of one family. Arrays go by name; an absent one is None or left out.

    `wanted` names the optional results of a call: statistics forward, gradients backward.
    """

    name: str
    inputs: Names
    outputs: Names
    options_type: Any
    make_options: Callable[..., Any]
    host: Callable[[Arrays, Any], None]
    planner: Callable[[Builder, dict[str, BufferView], Any], None]

    statistics: Names = ()  # results that only the backward pass reads; they carry no gradient
    sums: Names = ()  # results that add up over the axes of x that they lack
    overwritable: Names = ()  # inputs that an output may be

    def __init__(self) -> None:
        self.slots = self.inputs + self.outputs
        # Typed, so that 2.0 and True are not taken for a cached 2 and 1.
        self.cached_options = functools.lru_cache(1024, typed=True)(self.make_options)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @abstractmethod
    def _results(self, inputs: Specs, options: Any, wanted: Names) -> dict[str, Result]:
        """Check the shapes and describe the results."""

    @abstractmethod
    def axis_order(self, ndim: int, options: Any) -> Shape:
        """x's axes in the order in which the back ends take them, independent ones first."""

    @abstractmethod
    def independent_axes(self, ndim: int, options: Any) -> Shape:
        """The axes along which x can be cut and each piece run alone."""

    def placement(self, name: str, ndim: int, x_ndim: int, options: Any) -> Shape:
        """The axis of x that each axis of an operand lines up with."""
        return (*range(options.batch), *range(x_ndim - ndim + options.batch, x_ndim))

    def save_for_backward(
        self, inputs: Arrays, results: Arrays, options: Any
    ) -> tuple[dict[str, Any], Any]:
        """The arrays and options that `vjp` needs of a call made with its statistics."""
        return {}, options

    def vjp(
        self, run: Run, saved: Arrays, options: Any, cotangents: Arrays, needed: Collection[str]
    ) -> dict[str, Any]:
        """Gradients by input name, from cotangents by result name. A missing one is zero.

        One array may serve as two gradients, and a cotangent may be handed on in its own dtype.
        """
        raise NotImplementedError("normcupy's ops have no second derivative")

    def results(self, inputs: Specs, options: Any, wanted: Names = ()) -> dict[str, Result]:
        """Check a call and describe its results, in the order of `outputs`.

        Sizes may be symbolic: they are compared and multiplied, never hashed.
        """
        if inputs["x"].ndim < options.batch:
            raise ValueError(f"x has shape {inputs['x'].shape}, but {options.batch} mapped axes")
        for name, spec in inputs.items():
            if spec.dtype not in FLOATS:
                raise TypeError(f"{name} has dtype {spec.dtype}; use one of {', '.join(FLOATS)}")
        found = self._results(inputs, options, wanted)
        return {name: found[name] for name in self.outputs if name in found}

    def fresh_results(self, given: Specs, options: Any, wanted: Names) -> dict[str, Result]:
        """As `results`, but `given` may hold outputs too: those are checked and left out."""
        inputs = {name: spec for name, spec in given.items() if name in self.inputs}
        results = self.results(inputs, options, wanted)
        for name, argument in OUT_ARGUMENTS.items():
            if name in given:
                _check_out(argument, given[name], results.pop(name))
        return results

    def check_differentiable(self, options: Any, has_outs: bool) -> None:
        if has_outs:
            raise ValueError(
                "out= and residual_out= cannot be used under differentiation; "
                "drop them, or call where no gradient is recorded"
            )
        if getattr(options, "fp8", None):
            raise TypeError(
                "quantize= has no gradient; drop it, or call where no gradient is recorded"
            )

    def check_cotangents(self, cotangents: Arrays) -> None:
        if any(name in cotangents for name in self.statistics):
            raise TypeError("a norm's statistics have no gradient; stop it where they are used")

    def shard_axes(self, shapes: Mapping[str, Shape], options: Any) -> Shape:
        """The axes along which x can be cut and each piece given a call of its own."""
        return self.independent_axes(len(shapes["x"]), options)

    def shard_labels(
        self, shapes: Mapping[str, Shape], options: Any
    ) -> dict[str, tuple[int | None, ...]]:
        """For each axis of each operand, the shard axis of x that it is cut with, if any."""
        x = shapes["x"]
        cuttable = self.shard_axes(shapes, options)
        return {
            name: tuple(
                axis if axis in cuttable and size == x[axis] else None
                for size, axis in zip(
                    shape, self.placement(name, len(shape), len(x), options), strict=True
                )
            )
            for name, shape in shapes.items()
        }

    def run_on_host(self, arrays: Arrays, options: Any) -> None:
        """Fill the NumPy results among `arrays` from the inputs among them. x is not empty."""
        with np.errstate(all="ignore"):
            self.host(self._arranged(arrays, options), options)

    def plan(
        self, specs: Specs, options: Any, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        """The launches that fill the results among `specs`. Buffers are in their order.

        Scratch stays below the limit wherever it can.
        """
        x = specs["x"]
        if x.size == 0:
            return self._plan_empty(specs, options)
        views = {name: BufferView.of(name, i, spec) for i, (name, spec) in enumerate(specs.items())}
        real = arithmetic_dtype(*(spec.dtype for spec in specs.values()))
        limit = scratch_limit or usual_scratch_limit(x.size * x.itemsize)
        return plan_within_scratch(
            lambda: Builder(device, len(specs), real, limit),
            lambda builder, piece: self.planner(builder, piece, options),
            self._arranged(views, options),
            len(self.independent_axes(x.ndim, options)),
            self.sums,
        )

    def _plan_empty(self, specs: Specs, options: Any) -> Plan:
        inputs = {name: spec for name, spec in specs.items() if name in self.inputs}
        fills = [
            Fill(
                list(specs).index(name),
                specs[name].size,
                np.array(result.fill, NUMPY_DTYPES[result.dtype]).tobytes(),
            )
            for name, result in self.results(inputs, options, tuple(specs)).items()
            if specs[name].size
        ]
        return Plan(fills=tuple(fills))

    def _arranged(self, arrays: Arrays, options: Any) -> dict[str, Any]:
        """Views with x's rank and the axes in `axis_order`, of length 1 where they broadcast."""
        ndim = arrays["x"].ndim
        order = self.axis_order(ndim, options)
        arranged = {}
        for name, array in arrays.items():
            present = self.placement(name, array.ndim, ndim, options)
            axes = [*present, *(axis for axis in range(ndim) if axis not in present)]
            padded = array[(..., *[None] * (ndim - array.ndim))]
            arranged[name] = padded.transpose([axes.index(axis) for axis in order])
        return arranged

    def encode(self, options: Any, wanted: Names) -> str:
        """A call's options as the text that traced programs carry."""
        return stored.encode(options, wanted)

    @functools.lru_cache(1024)  # noqa: B019 - ops live as long as the process
    def decode(self, text: str) -> tuple[Any, Names]:
        return stored.decode(text, self.options_type, self.outputs)


def by_name(names: Names, arrays: Sequence[Any]) -> dict[str, Any]:
    """The arrays that are present. There may be fewer arrays than names."""
    return {name: array for name, array in zip(names, arrays, strict=False) if array is not None}


def gradient_names(needed: Collection[str], inputs: Names) -> Names:
    return tuple(f"d{name}" for name in inputs if name in needed)


def by_input(gradients: Arrays) -> dict[str, Any]:
    return {name.removeprefix("d"): gradient for name, gradient in gradients.items()}


def own_shape(spec: Spec, options: Any) -> Shape:
    """The shape that the caller sees, inside any vmap."""
    return tuple(spec.shape[options.batch :])


def require_shape(inputs: Specs, name: str, shape: Shape, options: Any, meaning: str) -> None:
    if name in inputs and tuple(inputs[name].shape) != tuple(shape):
        raise ValueError(
            f"{name} has shape {own_shape(inputs[name], options)}; "
            f"it must be {tuple(shape[options.batch :])}, {meaning}"
        )


def broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        size == 1 or size == wanted
        for size, wanted in zip(reversed(shape), reversed(target), strict=False)
    )


def _check_out(argument: str, out: Spec, result: Result) -> None:
    if tuple(out.shape) != tuple(result.shape):
        raise ValueError(
            f"{argument} has shape {tuple(out.shape)}; the result's is {tuple(result.shape)}"
        )
    holds_bits = out.dtype == "uint8" and result.dtype.startswith("float8")
    if out.dtype != result.dtype and not holds_bits:
        raise TypeError(f"{argument} has dtype {out.dtype}; the result's is {result.dtype}")
