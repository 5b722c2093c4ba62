"""QuACK's kernels, with their defaults."""

import importlib
import importlib.util


def is_installed():
    return importlib.util.find_spec("quack") is not None


def function(module, name):
    """Gives a call of one of its functions, which is imported only when it is called."""
    return lambda *tensors: getattr(importlib.import_module(f"quack.{module}"), name)(*tensors)
