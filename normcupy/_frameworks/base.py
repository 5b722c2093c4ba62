"""What an adapter does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from normcupy._ops.base import OUT_ARGUMENTS, Arrays, Names, Op, Run, by_name

Outs = tuple[Any, ...] | None
Call = Callable[[Op, Sequence[Any], Any, Names, Outs], Sequence[Any]]


class Adapter(ABC):
    takes_any_array = False  # if so, it gets every call in which one array is its own

    @abstractmethod
    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        """The op's outputs, None where absent, recorded for the framework's differentiation."""

    def call_directly(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any] | None:
        """A short cut that is tried first, on any arrays. None sends the call the long way."""
        return None

    def lend(self, name: str, array: Any, writing: bool) -> Any:
        """A NumPy or CuPy view of an array, for a call that belongs to another framework."""
        return array

    def adopt(self, name: str, array: Any) -> Any:
        """An array that another adapter has lent, in a form that `call` takes."""
        return array


def run_by(call: Call) -> Run:
    """A function like `Adapter.call` in the form that `Op.pull_back` takes."""

    def run(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
        arrays = [inputs.get(name) for name in op.inputs]
        return by_name(op.outputs, call(op, arrays, options, wanted, None))

    return run


def mixed_devices(name: str, device: str, x_device: str) -> ValueError:
    name = OUT_ARGUMENTS.get(name, name)
    return ValueError(f"{name} is on {device} but x is on {x_device}; move it to x's device")


def lost_gradient(name: str, framework: str) -> TypeError:
    return TypeError(
        f"{name} may need a gradient from {framework}, which cannot give one because x is not its "
        f"array; make x a {framework} array too, or stop {name}'s gradient"
    )


def not_writable(name: str, what: str) -> ValueError:
    return ValueError(f"{name} is {what}; pass an array that can be written, or leave {name} out")
