"""The interface of an op. It is all that an adapter may use of one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from normcupy._base.dtypes import BYTE_FLOATS, FLOATS, INTEGERS, ITEMSIZE, arithmetic_dtype
from normcupy._base.layout import Result, Shape, Spec
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._formula.library import Library
from normcupy._formula.shards import Start
from normcupy._formula.text import RESULTS
from normcupy._ops import stored

Names = tuple[str, ...]
Specs = Mapping[str, Spec]
Arrays = Mapping[str, Any]
Dtypes = Mapping[str, str]
# An adapter runs an op on its own arrays with this: (op, inputs, options, wanted) -> results.
Run = Callable[["Op", Arrays, Any, Names], Arrays]

# The argument through which a caller may supply each result.
OUT_ARGUMENTS = {"y": "out", "total": "residual_out", "found_scale": "block_scale"}
OUT_ARGUMENTS |= {name: f"out[{place}]" for place, name in enumerate(RESULTS)}
NOT_DIFFERENTIABLE = "quantize= has no gradient; drop it, or call where no gradient is recorded"


class Op(ABC):
    """The forward or the backward pass of one family of kernels.

    Arrays are passed by name; an absent one is None or left out.

    `wanted` names the optional results of a call: statistics forward, gradients backward.
    """

    name: str
    inputs: Names
    outputs: Names
    options_type: Any  # a record of options.py
    make_options: Callable[..., Any]  # checks a caller's options and returns that record

    forward_op: "Op | None" = None  # the op that this one is the backward pass of
    statistics: Names = ()  # results that only the backward pass reads; they carry no gradient
    sums: Names = ()  # results, such as dweight, that are summed over the axes of x that they lack
    overwritable: Names = ()  # inputs that may be passed as an output too, to work in place
    rounds_to_out = False  # whether an `out` may have a narrower float dtype than its result

    def __init__(self) -> None:
        self.slots = self.inputs + self.outputs
        # Typed, so that 2.0 and True are not taken for a cached 2 and 1.
        self.cached_options = functools.lru_cache(1024, typed=True)(self.make_options)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def saved_statistics(self) -> Names:
        """The inputs of a backward op that are its forward op's statistics."""
        return self.forward_op.statistics if self.forward_op else ()

    @abstractmethod
    def _results(self, inputs: Specs, options: Any, wanted: Names) -> dict[str, Result]:
        """Checks the shapes and describes the results."""

    @abstractmethod
    def independent_axes(self, ndim: int, options: Any) -> Shape:
        """The axes along which x can be split into pieces that do not depend on each other."""

    def placement(self, name: str, ndim: int, x_ndim: int, options: Any) -> Shape:
        """The axis of x that each axis of an operand lines up with."""
        return (*range(options.batch), *range(x_ndim - ndim + options.batch, x_ndim))

    def integer_inputs(self, options: Any) -> Names:
        return ()

    def dtypes_of(self, name: str, options: Any) -> Names:
        """The dtypes that an input may have."""
        return INTEGERS if name in self.integer_inputs(options) else FLOATS

    def arithmetic(self, dtypes: Iterable[str], options: Any) -> str:
        """The dtype that a call computes in, given those of its operands."""
        return arithmetic_dtype(*dtypes)

    def primary_input(self, name: str) -> str:
        """Names the input that an operand is sharded with. It is x, unless the op joins two
        calls, as RoPE does."""
        return "x"

    def with_work(self, operands: Arrays) -> dict[str, Any]:
        """Gives the operands that a kernel must work on. If one is empty, all that share its
        primary input are left out, and the results among those get their `fill`."""
        empty = {self.primary_input(name) for name, each in operands.items() if each.size == 0}
        return {
            name: each for name, each in operands.items() if self.primary_input(name) not in empty
        }

    def name_in_single_call(self, name: str) -> str:
        """Gives an operand's name in a call that has only the operands that share its primary
        input."""
        return name

    def may_overwrite(self, output: str, name: str) -> bool:
        """Whether this output may be the very memory of that input."""
        return name in self.overwritable

    def save_for_backward(
        self, inputs: Arrays, results: Arrays, options: Any
    ) -> tuple[dict[str, Any], Any]:
        """The arrays and options that `vjp` needs. `results` must include the statistics."""
        return {}, options

    def save_inputs(
        self, inputs: Arrays, results: Arrays, options: Any
    ) -> tuple[dict[str, Any], Any]:
        """A `save_for_backward` that keeps the inputs and the statistics."""
        saved = {name: inputs[name] for name in self.inputs if name in inputs}
        return saved | {name: results[name] for name in self.statistics if name in results}, options

    def unread(self, inputs: Arrays, options: Any, needed: Collection[str]) -> Names:
        """Inputs that need not be saved, if only the `needed` ones are to get gradients."""
        return ()

    def vjp(
        self, run: Run, saved: Arrays, options: Any, cotangents: Arrays, needed: Collection[str]
    ) -> dict[str, Any]:
        """Gives gradients by input name, from cotangents by result name. A missing one is zero.

        Two gradients may be the same array, and a gradient may be a cotangent itself, not
        converted to the input's dtype.
        """
        raise NotImplementedError("normcupy's ops have no second derivative")

    def results(self, inputs: Specs, options: Any, wanted: Names = ()) -> dict[str, Result]:
        """Checks a call and describes its results, in the order of `outputs`.

        Sizes may be symbolic: they are compared and multiplied, never hashed.
        """
        if inputs["x"].ndim < options.batch:
            raise ValueError(f"x has shape {inputs['x'].shape}, but {options.batch} mapped axes")
        for name, spec in inputs.items():
            dtypes = self.dtypes_of(name, options)
            if spec.dtype not in dtypes:
                raise TypeError(f"{name} has dtype {spec.dtype}; use one of {', '.join(dtypes)}")
        found = self._results(inputs, options, wanted)
        return {name: found[name] for name in self.outputs if name in found}

    def fresh_results(self, given: Specs, options: Any, wanted: Names) -> dict[str, Result]:
        """The results that must be allocated. Outputs in `given` are checked and left out."""
        inputs = {name: spec for name, spec in given.items() if name in self.inputs}
        results = self.results(inputs, options, wanted)
        outs = {name: given[name] for name in OUT_ARGUMENTS if name in given}
        check_outs(outs, results, may_round=self.rounds_to_out)
        return {name: result for name, result in results.items() if name not in outs}

    def check_differentiable(self, options: Any, has_outs: bool) -> None:
        if has_outs:
            raise ValueError(
                "out= and residual_out= cannot be used under differentiation; "
                "drop them, or call where no gradient is recorded"
            )
        if getattr(options, "quantization", None):
            raise TypeError(NOT_DIFFERENTIABLE)

    def check_cotangents(self, cotangents: Arrays) -> None:
        if any(name in cotangents for name in self.statistics):
            raise TypeError("a norm's statistics have no gradient; stop it where they are used")

    def shard_axes(self, shapes: Mapping[str, Shape], options: Any) -> Shape:
        """The axes along which x can be sharded, with a separate call on each shard."""
        return self.independent_axes(len(shapes["x"]), options)

    def for_shard(
        self, whole: Arrays, shards: Arrays, options: Any, starts: Mapping[int, Start], xp: Library
    ) -> tuple[Arrays, Any]:
        """Gives the inputs and options of the call on one shard, which has these `starts` along the
        axes of x that are cut. Only the shapes of the `whole` arrays are read."""
        return shards, options

    def shard_labels(
        self, shapes: Mapping[str, Shape], options: Any
    ) -> dict[str, tuple[int | None, ...]]:
        """Gives each axis of each operand the axis of its primary input that it is cut with, or
        None."""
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

    def decomposed(
        self,
        inputs: Arrays,
        dtypes: Dtypes,
        options: Any,
        library: Library,
        wanted: Collection[str],
    ) -> dict[str, Any]:
        """Evaluates the op's formula in a library's own ops, and gives the `wanted` results.

        `dtypes` are those that the inputs had before any widening. The results have not been
        rounded or quantised, and one of another rank than its `Result` must be reshaped.
        """
        raise NotImplementedError(f"{self.name} has no single formula")

    @abstractmethod
    def run_on_host(self, arrays: Arrays, options: Any) -> None:
        """Fills the NumPy results among `arrays` from the inputs among them. x is not empty."""

    @abstractmethod
    def plan(
        self, specs: Specs, options: Any, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        """Plans the launches that fill the results among `specs`, with buffers in the order of
        `specs`.

        Scratch stays below the limit wherever it can.
        """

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
    """Names the needed gradients as a backward op does: `dweight` for `weight`, and so on."""
    return tuple(f"d{name}" for name in inputs if name in needed)


def by_input(gradients: Arrays) -> dict[str, Any]:
    """A backward op's results, keyed by the names of the forward op's inputs."""
    return {name.removeprefix("d"): gradient for name, gradient in gradients.items()}


def check_outs(outs: Specs, results: Mapping[str, Result | Spec], *, may_round: bool) -> None:
    for name, out in outs.items():
        _check_out(OUT_ARGUMENTS[name], out, results[name], may_round)


def _check_out(argument: str, out: Spec, result: Result | Spec, may_round: bool) -> None:
    if tuple(out.shape) != tuple(result.shape):
        raise ValueError(
            f"{argument} has shape {tuple(out.shape)}; the result's is {tuple(result.shape)}"
        )
    is_raw_bits = out.dtype == "uint8" and result.dtype in BYTE_FLOATS
    are_floats = out.dtype in FLOATS and result.dtype in FLOATS
    is_rounded = may_round and are_floats and ITEMSIZE[out.dtype] < ITEMSIZE[result.dtype]
    if out.dtype != result.dtype and not is_raw_bits and not is_rounded:
        raise TypeError(f"{argument} has dtype {out.dtype}; the result's is {result.dtype}")
