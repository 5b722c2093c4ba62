"""Lets LoRA adapters that take turns share their graphs.

PEFT's layers look their weights up by the adapter's name, so Dynamo would compile a graph for each
name. Once a family has met a few, its graphs are given a copy of the module in which the active
adapters have fixed names. Only PEFT's own code may see that, and no graph may change the copy.
"""

from typing import Any

from torch import nn

from normcupy._frameworks.torch.private.capture import children_of, shallow_copy
from normcupy.torch._patch.frame import TraceSummary
from normcupy.torch._patch.gaps import Refusal

_UNCHANGED = ("weight", "bias", "in_features", "out_features", "base_layer", "forward")


class NamesAreSeen(Refusal):
    """The traced code could tell that its adapters were renamed."""


def is_lora_layer(module: Any) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer" and "lora_A" in children_of(module)


def active_names(module: nn.Module) -> frozenset[str]:
    layers: Any = filter(is_lora_layer, module.modules())
    return frozenset(name for layer in layers for name in layer.active_adapters)


def rename(layer: Any) -> None:
    """Gives the active adapters fixed names, in a copy of a layer. A layer with a merged adapter,
    or with a variant such as DoRA, is left as it is."""
    if not is_lora_layer(layer) or layer.merged_adapters or layer.lora_embedding_A:
        return
    own = vars(layer)
    names = {name: f"normcupy_{place}" for place, name in enumerate(layer.active_adapters)}
    if not names.keys().isdisjoint(own.get("lora_variant", ())):
        return

    def renamed(table: dict[str, Any]) -> dict[str, Any]:
        return {new: table[old] for old, new in names.items() if old in table}

    own["_active_adapter"] = [names[each] for each in layer.active_adapters]
    for key, value in own.items():
        if type(value) is dict and value and key[0] != "_" and key != "kwargs":
            own[key] = renamed(value)
    for key, child in children_of(layer).items():
        if type(child) is nn.ModuleDict and children_of(child):
            children_of(layer)[key] = duplicate = shallow_copy(child)
            duplicate.clear()
            children_of(duplicate).update(renamed(children_of(child)))


def check_use(package: str, operation: str, detail: Any) -> None:
    """Refuses a use of a renamed layer that could see the names. `package` is that of the code that
    uses it."""
    looks_in = operation in ("LOAD_ATTR", "LOAD_METHOD", "CALL") and detail not in _UNCHANGED
    if looks_in and detail is not isinstance and package not in ("peft", "torch"):
        raise NamesAreSeen


def check_trace(summary: TraceSummary) -> None:
    if any(isinstance(each, nn.Module) for each in (*summary.changed, *summary.kept)):
        raise NamesAreSeen
