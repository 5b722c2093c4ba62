"""What Inductor's generated code calls to run one of our ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from normcupy._base.code_builder import CodeBuilder, listed
from normcupy._frameworks.cache import LAYOUTS_KEPT, BoundedCache
from normcupy._frameworks.launcher import write_operand_guards
from normcupy._frameworks.torch import library, private, storage
from normcupy._frameworks.torch.checks import checked_results
from normcupy._frameworks.torch.runner import QuickRunner
from normcupy._ops import OPS
from normcupy._ops.base import Arrays, Names, Op, by_name

Tensors = Sequence[torch.Tensor]


class _SiteRunner(QuickRunner):
    """Like Inductor's own kernels, its launchers trust the layouts that they are given."""

    allocates_results = False

    def write_guards(self, code: CodeBuilder, arrays: Arrays) -> None:
        private.write_eager_guard(code)
        self.write_data_pointers(code, arrays)

    def prepare_site(self, op: Op, text: str, given: Arrays) -> Callable[[Tensors], bool | None]:
        options, wanted = op.decode(text)
        inputs = {name: given[name] for name in op.inputs if name in given}
        results = checked_results(op, inputs, options, wanted)
        specs = {name: self.spec(name, tensor) for name, tensor in given.items()}
        found = {n: (spec.shape, spec.dtype) for n, spec in specs.items() if n not in inputs}
        if found != {name: (tuple(each.shape), each.dtype) for name, each in results.items()}:
            raise RuntimeError(
                f"compiled code gives {op.name} results of the wrong kind; clear Inductor's cache"
            )
        code = CodeBuilder("compiled_launcher", ["tensors"])
        code.add(f"{listed(given)} = tensors")
        write_operand_guards(code, given, specs, self.write_guards)
        storage.write_storage_guards(code, inputs)  # Inductor has just allocated the results
        self.write_work(code, op, specs, results, options, self.device_name(given["x"]))
        code.add("return True")
        return code.function()

    def launchers_for(self, op: Op, text: str, given: Arrays) -> list[Any]:
        """Gives the launchers for these layouts. All call sites share them, so that a model's
        layers are planned once for each new length."""
        layouts = ((name, t.shape, t.stride(), t.dtype, t.device) for name, t in given.items())
        key = (op, text, *layouts)
        launchers = self._launchers.get(key, [])
        self._launchers.add(key, launchers)
        return launchers


_RUNNER = _SiteRunner()


@torch.no_grad()
def _call_operator(op: Op, text: str, given: Arrays) -> None:
    results = library.operator_of(op)(*map(given.get, op.inputs), text)
    for name, result in zip((n for n in given if n in op.outputs), results, strict=True):
        given[name].copy_(result)


def call_site(name: str, text: str, operands: Names) -> Callable[[tuple[int, ...], Tensors], None]:
    """Gives a function that runs the op. That takes the sizes that vary between calls, and the
    tensors that `operands` names, results last.

    The operands' layouts may depend on nothing but those sizes.
    """
    op, by_sizes = OPS[name], BoundedCache()

    def call_anew(sizes: tuple[int, ...], tensors: Tensors) -> None:
        given = by_name(operands, tensors)
        if not private.PRESENT or private.is_intercepted():
            return _call_operator(op, text, given)
        if not all(map(storage.has_memory, tensors)):
            return _call_operator(op, text, given)
        launchers = _RUNNER.launchers_for(op, text, given)
        by_sizes.add(sizes, launchers)
        if not any(launcher(tensors) for launcher in launchers):
            launcher = _RUNNER.prepare_site(op, text, given)
            launchers[:] = (launcher, *launchers)[:LAYOUTS_KEPT]
            if not launcher(tensors):  # another thread has changed what it guards
                _call_operator(op, text, given)

    def call(sizes: tuple[int, ...], tensors: Tensors) -> None:
        for launcher in by_sizes.get(sizes, ()):
            if launcher(tensors):
                return
        call_anew(sizes, tensors)

    return call
