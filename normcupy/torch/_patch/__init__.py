"""patch and unpatch.

A candidate module's code is run on symbolic tensors (`sandbox`, `symbolic`). That gives a graph
for each way through it (`trace`), and a guard on all else that it read (`guards`). The graphs'
regions become our ops, and the rest is written out as it was (`program`). A subclass runs the
result for as long as the guards hold (`subclass`, `programs`).
"""

from torch import nn

from normcupy.torch import _modules
from normcupy.torch._patch import candidates, subclass
from normcupy.torch._patch.children import unpatched
from normcupy.torch._patch.programs import Programs, Shared
from normcupy.torch._patch.report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a torch.nn.Module, such as a pipeline's unet"
        )


def _patch_module(
    module: nn.Module, kind: candidates.Kind, shared: Shared, report: PatchReport, name: str
) -> None:
    subclass.remove(module)
    if isinstance(module, _modules.RMSNorm | _modules.LayerNorm | _modules.GroupNorm):
        report.left[name] = "it is normcupy's already"
    elif not subclass.would_be_called(module, kind.method):
        report.left[name] = f"something else has replaced its {kind.method}"
    else:
        programs = Programs(unpatched(type(module), kind.method), kind, shared, report, name)
        description, fuses = programs.prepare(module)
        if not fuses:
            report.left[name] = description
            return
        try:
            subclass.install(module, programs)
        except Exception as error:  # from a stranger's __init_subclass__ or metaclass
            report.left[name] = f"subclassing it raised {type(error).__name__}: {error}"
            return
        if reason := kind.why_unused(module):  # but it may be switched on later
            report.left[name] = reason
        else:
            report.replaced[name] = description


def patch(model: nn.Module) -> PatchReport:
    """Makes a model's norms and gated activations run on normcupy's kernels, in place.

    A module is replaced only where its own code computes one of our formulas. Parameters,
    state-dict keys and hooks stay as they are. Patching twice does no harm.
    """
    _require_module(model)
    report, shared = PatchReport(), Shared()
    chosen = [(name, m, kind) for name, m in model.named_modules() if (kind := candidates.kind(m))]
    # Children first: a parent's guards see their types.
    for name, module, kind in reversed(chosen):
        report._classes[name] = type(module).__name__
        _patch_module(module, kind, shared, report, name)
    report.replaced = dict(reversed(report.replaced.items()))
    report.left = dict(reversed(report.left.items()))
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    _require_module(model)
    for module in model.modules():
        subclass.remove(module)
