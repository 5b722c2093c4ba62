"""Finds from a traced graph how a recording must treat each input, or why there can be none."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from normcupy._frameworks.torch import private
from normcupy._frameworks.torch.private import graphs
from normcupy._frameworks.torch.private.replay import DYNAMO
from normcupy.torch._replay import cuda
from normcupy.torch._rewrite.graph.aliases import storages_of, why_left
from normcupy.torch._rewrite.graph.calls import aten_schemas, is_random, located, spelling_of
from normcupy.torch._rewrite.graph.effects import NUMBERS, custom_schemas, effect_of
from normcupy.torch._rewrite.graph.tensors import example, is_plain, tensors_in

_PACKAGES = ("torch", "normcupy", "_operator", "builtins", "math")
# These higher-order ops only run their bodies. A Triton kernel does not say what it writes.
_WRAPPERS = ("autograd_function_apply", "invoke_subgraph")
# torch's own functions of these names act on the host, on another stream or on other ranks.
_HOST_WORDS = ("distributed", "c10d", "stream", "event", "synchronize", "seed", "rng", DYNAMO)
_FROM_HOST = ("tensor", "new_tensor", "as_tensor")
_MOST_ON_HOST = 16  # A call is keyed by the values of a host tensor of up to this many elements.


class NotReplayable(Exception):
    """A graph must always run op by op. The message says why."""


class Interface(NamedTuple):
    """Each list holds the positions of some of a graph's inputs."""

    device: torch.device
    in_place: list[int]  # Weights and buffers are read where they lie, so their addresses count.
    copied: list[int]
    on_host: list[int]  # A recording freezes these numbers and host tensors, so their values count.
    symbolic: list[int]  # The guards let the sizes or strides of these tensors vary.
    written: list[int]
    needs_backward: bool


def is_on_device(value: Any) -> bool:
    """Whether a kernel reads this value from memory. Dynamo passes a float as a host tensor."""
    if not isinstance(value, torch.Tensor) or value.device.type != cuda.DEVICE_TYPE:
        return False
    return not (value.is_cpu and value.ndim == 0 and value.dtype == torch.float64)


def _calls(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from (node for node in each.graph.nodes if node.op.startswith("call"))


def _may_act_on_host(node: Node) -> bool:
    """Whether the call may do more than launch kernels. A replay would skip the rest."""
    target = node.target
    if isinstance(target, graphs.HigherOrderOperator):
        return spelling_of(node) not in _WRAPPERS
    if schemas := custom_schemas(target):
        return not all(each.name.startswith("normcupy::") for each in schemas)
    if node.op == "call_module":
        return True
    if example(node) is not None and effect_of(node).is_known:
        return False
    home = "torch" if node.op == "call_method" else getattr(target, "__module__", None) or "torch"
    name = f"{home}.{spelling_of(node)}".lower()
    return home.partition(".")[0] not in _PACKAGES or any(word in name for word in _HOST_WORDS)


def _why_not(node: Node) -> str | None:
    if _may_act_on_host(node):
        return "it may do more than launch kernels"
    value = example(node)
    results = [*tensors_in(value)]
    given = [*tensors_in([*map(example, node.all_input_nodes)])]
    gives_number = isinstance(value, NUMBERS) and spelling_of(node) == "item"
    if (gives_number and any(map(is_on_device, given))) or free_unbacked_symbols(results):
        return "the host waits for its result"
    if is_random(node) and not all(map(is_on_device, results)):
        return "it draws random numbers on the host"
    # An op may take a host tensor of no dimensions, which it passes to its kernel by value.
    is_scalar_operand = all(each.ndim == 0 or each.is_cuda for each in given) and all(
        each.is_cuda for each in (*given[:1], *results)
    )
    is_mixed = len({each.device for each in (*given, *results)}) > 1 and not is_scalar_operand
    is_upload = spelling_of(node) in _FROM_HOST and any(
        is_on_device(each) and each.numel() for each in results
    )
    return "it copies between the host and the GPU" if is_mixed or is_upload else None


def _fill_scalars(module: GraphModule) -> None:
    """Has a kernel write each `torch.tensor(number)`, since a recording cannot copy from the host.
    transformers makes one for each mask of eager attention."""
    for node in _calls(module):
        made = example(node)
        if node.target is not torch.tensor or not is_on_device(made) or made.requires_grad:
            continue
        if len(node.args) == 1 and type(node.args[0]) in (bool, int, float):
            # torch.full would refuse a number that rounds to infinity.
            rounded = torch.tensor(node.args[0], dtype=made.dtype, device="cpu").item()
            node.target, node.args = torch.full, ((), rounded)
            node.update_kwarg("dtype", made.dtype)
            cast(GraphModule, node.graph.owning_module).recompile()


def _declared_writes(node: Node) -> Iterator[Any]:
    """Gives the arguments that the op's schemas say it writes."""
    for schema in custom_schemas(node.target) or aten_schemas(spelling_of(node)):
        given = dict(zip((each.name for each in schema.arguments), node.args, strict=False))
        for each in schema.arguments:
            if each.is_write and not each.is_out:
                yield map_arg(given.get(each.name, node.kwargs.get(each.name)), example)


def _memory(values: Iterable[Any]) -> set[Any]:
    return {each.untyped_storage() for each in tensors_in([*values]) if is_plain(each)}


def _written_memory(module: GraphModule) -> set[Any]:
    """Finds the memory that the graph updates. Versions alone would not do, for a fake tensor may
    start with one, and some ops count none."""
    values = tensors_in([*map(example, module.graph.nodes)])
    counted, found = _memory(filter(private.may_have_been_written, values)), set()
    for node in _calls(module):
        effect = effect_of(node)
        given = [*tensors_in([*map(example, effect.writes)])]
        if effect.is_known:
            found |= _memory(given)
            continue
        found |= _memory(given) & counted | _memory(_declared_writes(node))
        # No schema says that these update their running statistics.
        if spelling_of(node).endswith(("batch_norm", "instance_norm")):
            found |= _memory(each for each in given if each.ndim == 1 and not each.requires_grad)
    return found


def _reads_around(node: Node, inputs: set[Any]) -> bool:
    """Whether the call could tell an input from a copy, which has none of the memory around it."""
    is_raw = spelling_of(node).startswith(("as_strided", "storage_offset", "data_ptr"))
    return is_raw and not inputs.isdisjoint(_memory(map(example, node.all_input_nodes)))


def _stays_in_place(node: Node) -> bool:
    return graphs.is_static_input(node) or isinstance(example(node), torch.nn.Parameter)


def interface_of(module: GraphModule, trusted: Any = None) -> Interface:
    """Readies and describes a graph that has not been rewritten yet, or raises NotReplayable. The
    function `trusted` is known to launch kernels and do nothing else."""
    try:
        _fill_scalars(module)
        return _interface_of(module, trusted)
    except NotReplayable:
        raise
    except Exception as error:  # The graph can still run op by op.
        raise NotReplayable(f"examining its graph raised {error!r}") from None


def _interface_of(module: GraphModule, trusted: Any) -> Interface:
    if reason := why_left(module.graph):
        raise NotReplayable(f"it holds {reason}")
    for node in _calls(module):
        if node.target is not trusted and (reason := _why_not(node)):
            raise NotReplayable(f"it calls {located(node, reason)}")
    if any(map(is_on_device, map(example, module.graph.find_nodes(op="get_attr")))):
        raise NotReplayable("it holds a tensor that is no input, whose address nothing would check")
    inputs = [*module.graph.find_nodes(op="placeholder")]
    values = [*map(example, inputs)]
    results = [*tensors_in([*map(example, module.graph.output_node().all_input_nodes)])]
    tensors = [*tensors_in(values), *results]
    if not all(is_plain(each) or isinstance(each, NUMBERS) for each in (*values, *results)):
        raise NotReplayable("it takes or gives something other than plain tensors and numbers")
    devices = {each.device for each in tensors if is_on_device(each)}
    if len(devices) != 1 or not all(map(is_on_device, results)):
        raise NotReplayable("its tensors are not all on one GPU")
    memory = _written_memory(module)
    written = [place for place, node in enumerate(inputs) if memory & storages_of(node)]
    on_device = [place for place, value in enumerate(values) if is_on_device(value)]
    on_host = [place for place in range(len(values)) if place not in on_device]
    for place in on_host:
        if isinstance(each := values[place], torch.Tensor):
            is_small = isinstance(each.numel(), int) and each.numel() <= _MOST_ON_HOST
            if place in written or each.requires_grad or not (is_small and each.is_cpu):
                raise NotReplayable("its tensors are not all on one GPU")
    needs_backward = any(each.requires_grad for each in results)
    if needs_backward and written:
        raise NotReplayable("it updates a buffer or an input in place, in training")
    copied = [place for place in on_device if not _stays_in_place(inputs[place])]
    copied_memory = _memory(values[place] for place in copied)
    for node in _calls(module):
        if _reads_around(node, copied_memory):
            raise NotReplayable(f"it calls {located(node, 'it depends on where an input lies')}")
    return Interface(
        devices.pop(),
        [place for place in on_device if place not in copied],
        copied,
        on_host,
        [place for place in on_device if free_symbols(values[place])],
        written,
        needs_backward,
    )
