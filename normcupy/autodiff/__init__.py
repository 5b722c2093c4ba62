"""Reverse-mode differentiation of functions of CuPy or NumPy arrays, with JAX's names."""

from normcupy.autodiff._transforms import custom_vjp, grad, stop_gradient, value_and_grad, vjp

__all__ = ["custom_vjp", "grad", "stop_gradient", "value_and_grad", "vjp"]
