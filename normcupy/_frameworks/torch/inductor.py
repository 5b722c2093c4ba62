"""Has Inductor's generated Python call our launchers, with no dispatcher in between.

Inductor allocates the results, so it reuses their memory as it does its own kernels'. A C++ wrapper
(AOTInductor's too) calls the registered operator, and so does all code if a name here is missing.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from normcupy._base.code_builder import listed
from normcupy._frameworks.torch.checks import checked_results
from normcupy._frameworks.torch.private.inductor import (
    ExternKernel,
    MutationOutput,
    NoneLayout,
    V,
    as_storage_and_layout,
    config,
    convert_shape_to_inductor,
    empty_strided,
    lowerings,
    make_fallback,
)
from normcupy._ops.base import Arrays, Names, Op, by_name

_IMPORT = "from normcupy._frameworks.torch.call_site import call_site"
_FORMAT = 1  # Raise this when the generated call changes its meaning.


class _Call(ExternKernel):
    """An op that writes into buffers, as a user's Triton kernel does."""

    def __init__(self, op: Op, text: str, inputs: Arrays, results: Arrays) -> None:
        operands = [self.realize_input(each) for each in (*inputs.values(), *results.values())]
        layouts = [as_storage_and_layout(each, freeze=True)[1] for each in operands]
        sizes = (V.graph.sizevars.simplify(n) for of in layouts for n in (*of.size, *of.stride))
        nothing = NoneLayout(device=operands[0].get_device())
        varying = dict.fromkeys(size for size in sizes if not size.is_number)
        super().__init__(None, nothing, self.unwrap_storage(operands), tuple(varying))
        self.site_arguments = (op.name, text, (*inputs, *results))
        self.name = V.graph.register_buffer(self)
        self.mutation_outputs = [MutationOutput(nothing, each, self) for each in results.values()]
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        site = f"normcupy_{self.get_name()}"
        wrapper.add_import_once(_IMPORT)
        wrapper.header.writeline(f"{site} = call_site{self.site_arguments!r}")
        sizes = listed(map(wrapper.codegen_python_sizevar, self.constant_args))
        tensors = listed(each.codegen_reference() for each in self.inputs)  # type: ignore[union-attr]
        wrapper.writeline(f"{site}({sizes}, {tensors})")


def _read_results(node: torch.fx.Node, names: Names) -> Names:
    if any(user.target is not operator.getitem for user in node.users):
        return names
    return tuple(names[user.args[1]] for user in node.users)  # type: ignore[index]


def _buffer_like(example: torch.Tensor) -> Any:
    shape, strides = map(convert_shape_to_inductor, (example.shape, example.stride()))
    return empty_strided(shape, strides, dtype=example.dtype, device=example.device)


def _lower(op: Op, by_operator: Callable[..., Any], *arguments: Any) -> Sequence[Any]:
    node = V.graph.current_node
    nodes = by_name(op.inputs, node.args)
    is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
    has_examples = not node.kwargs and all("val" in each.meta for each in (node, *nodes.values()))
    if not (is_python and has_examples and arguments[0].get_device().type in ("cpu", "cuda")):
        return by_operator(*arguments)
    examples = {name: each.meta["val"] for name, each in nodes.items()}
    options, wanted = op.decode(arguments[-1])
    names = tuple(checked_results(op, examples, options, wanted))
    if not {*op.statistics} & {*_read_results(node, names)}:
        wanted = tuple(name for name in wanted if name not in op.statistics)
    traced = by_name(names, node.meta["val"])
    results = {n: _buffer_like(traced[n]) for n in checked_results(op, examples, options, wanted)}
    _Call(op, op.encode(options, wanted), by_name(op.inputs, arguments), results)
    return [results.get(name) for name in names]


@cache
def _add_lowering(op: Op, registered: Any) -> None:
    make_fallback(registered, warn=False)
    lowerings[registered] = partial(_lower, op, lowerings[registered])


def register(op: Op, registered: Any) -> None:
    _add_lowering(op, registered)
    # This setting is part of the key of Inductor's caches, which outlive an upgrade of normcupy.
    # Each thread may have its own.
    ours = {"normcupy.call_site": f"{_IMPORT} {_FORMAT}"}
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | ours
