"""Reverse-mode differentiation of functions of CuPy or NumPy arrays, with JAX's names."""

from normcupy._frameworks import registry as _registry
from normcupy.autodiff._adapter import TracedAdapter as _TracedAdapter
from normcupy.autodiff._custom import custom_vjp
from normcupy.autodiff._traced import Traced as _Traced
from normcupy.autodiff._transforms import grad, stop_gradient, value_and_grad, vjp

__all__ = ["custom_vjp", "grad", "stop_gradient", "value_and_grad", "vjp"]

_registry.register(_Traced, _TracedAdapter())
