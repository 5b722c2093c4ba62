"""Finds the hooks and wrappers within a module, which a graph of it would skip."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from normcupy._frameworks.torch.private import capture as private
from normcupy._frameworks.torch.private.capture import children_of, forward_hooks_of, shallow_copy

Paths = frozenset[tuple[str, ...]]  # A path names the children that lead to an inner module.

# The misspelling is transformers' own.
_COLLECTOR = "install_output_capuring_hook.<locals>.output_capturing_hook"


def _is_wrapped(module: nn.Module) -> bool:
    """Whether something has replaced its `forward` on the instance."""
    if "forward" not in vars(module):
        return False
    return getattr(module.forward, "__func__", module) is not getattr(type(module), "forward", None)


def only_moves_inputs(module: Any) -> bool:
    """Whether its wrapper is accelerate's, with nothing to do but move the inputs to a device."""
    hook: Any = vars(module).get("_hf_hook")
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not (own or hook.io_same_device or hook.no_grad)
        and getattr(module._old_forward, "__func__", None) is type(module).forward
    )


def _place(function: Any) -> str:
    function = getattr(function, "func", function)  # A partial holds its function there.
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(function).__name__


def why_untraceable(
    module: nn.Module, called: Collection[str] = (), prefix: str = ""
) -> str | None:
    """Says which hook or wrapper within the module keeps it from being captured, if any. Dynamo
    would run such code once, on fake tensors, and replay only some of its effects. The children
    named in `called` are not traced, so theirs do not count."""
    for name, child in children_of(module).items():
        if child is None or name in called:
            continue
        own = prefix + name
        if hooks := private.hooks_of(child):
            return (
                f"its {own} has hooks ({_place(hooks[0])}). "
                "To capture it whole, remove them or put them on the whole."
            )
        if _is_wrapped(child):
            return (
                f"something else has replaced the forward of its {own} ({_place(child.forward)}). "
                "To capture it whole, remove that wrapper."
            )
        if private.is_compiled(child):
            return f"its {own} is compiled already. To capture it whole, do not compile that."
        if reason := why_untraceable(child, (), f"{own}."):
            return reason
    return None


def paths_to(module: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Paths:
    within = module.named_modules(remove_duplicate=False)
    return frozenset(tuple(name.split(".")) for name, each in within if name and is_wanted(each))


def with_changes(module: nn.Module, paths: Paths, change: Callable[[Any], None]) -> nn.Module:
    """Gives a shallow copy of the module, in which `change` has been applied to a copy of the
    module at each path."""
    copies = {(): shallow_copy(module)}
    for path in paths:
        own: Any = ()
        for name in path:
            children, own = children_of(copies[own]), (*own, name)
            if children.get(name) is None:
                break
            if own not in copies:
                copies[own] = children[name] = shallow_copy(children[name])
        else:
            change(copies[own])
    return copies[()]


def _is_collector(hook: Any) -> bool:
    """Whether this is a hook that collects outputs for transformers, which leaves them on a model
    once it has been asked for its hidden states."""
    return getattr(hook, "__qualname__", None) == _COLLECTOR


def _is_idle(hook: Any) -> bool:
    if not _is_collector(hook):
        return False
    wanted = hook.__globals__["_active_collector"].get()
    place = hook.__code__.co_freevars.index("key")
    return not wanted or hook.__closure__[place].cell_contents not in wanted


def has_collector(module: nn.Module) -> bool:
    return any(map(_is_collector, forward_hooks_of(module).values()))


def drop_idle(module: Any) -> None:
    """Removes the forward hooks from a copy, if they would all do nothing in this call."""
    if all(map(_is_idle, forward_hooks_of(module).values())):
        private.drop_forward_hooks(module)
