"""Records normcupy's own ops on the tape."""

from collections.abc import Sequence
from typing import Any

from normcupy._base.dtypes import FLOATS, dtype_name
from normcupy._frameworks import mixed, registry
from normcupy._frameworks.base import Adapter, Function, Outs
from normcupy._ops.base import Arrays, Names, Op, by_name
from normcupy.autodiff._arrays import is_plain_array
from normcupy.autodiff._tape import CONSTANT
from normcupy.autodiff._traced import Traced, read
from normcupy.autodiff._views import Memory, View


class TracedAdapter(Adapter):
    takes_any_array = True

    def call_either(self, quick: Function, general: Function, arrays: Sequence[Any]) -> Any:
        return general(*arrays)

    def check_outs(self, op: Op, results: Sequence[Any], outs: Arrays) -> None:
        op.check_differentiable(None, has_outs=True)

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        op.check_differentiable(options, outs is not None)
        tape, values = read(arrays)
        plain = by_name(op.inputs, [value.array for value in values])
        if not is_plain_array(plain["x"]):
            raise TypeError(
                f"x is a {type(plain['x']).__name__}; beside traced values it must be CuPy or NumPy"
            )
        results = mixed.run_mixed(op, plain, options, wanted or op.statistics)
        needed = by_name(op.inputs, [None if v.node is CONSTANT else v.node for v in values])
        constants = {id(array) for name, array in plain.items() if name not in needed}

        def save(name: str, array: Any) -> Any:
            is_constant = id(array) in constants
            if is_plain_array(array):
                return tape.save(array, is_constant)
            lender = registry.adapter_for(name, array)
            view = lender.to_foreign(name, array, writing=False)
            saved = tape.save(view, is_constant)
            mixed.hand_back([mixed.Loan(lender, view)])
            return saved

        saved, saved_options = op.save_for_backward(plain, results, options)
        unread = op.unread(plain, options, needed)
        saved = {name: save(name, array) for name, array in saved.items() if name not in unread}
        names = tuple(name for name in results if name not in op.statistics or name in wanted)
        names = tuple(name for name in names if dtype_name(results[name].dtype) in FLOATS)

        def back(cotangents: list[Any]) -> list[Any]:
            given = by_name(names, cotangents)
            op.check_cotangents(given)
            found = op.vjp(mixed.run_mixed, saved, saved_options, given, needed)
            return [found.get(name) for name in needed]

        made = tape.record(list(needed.values()), [results[name] for name in names], back)
        traced = by_name(names, [Traced(View(Memory(tape, value))) for value in made])
        return [traced.get(name, results.get(name)) for name in op.outputs]
