"""Liger's kernels, with their defaults."""

import importlib
import importlib.util


def is_installed():
    return importlib.util.find_spec("liger_kernel") is not None


def function(module, name, *constants):
    """Gives a call of one of its autograd Functions, which is imported only when it is called."""

    def call(*tensors):
        found = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
        return found.apply(*tensors, *constants)

    return call


def apply_to(model, **options):
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model=model, **options)
