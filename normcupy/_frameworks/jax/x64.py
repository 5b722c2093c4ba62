"""Keeps JAX's x64 mode the same for a call and for its rules."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def in_this_x64_mode(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `rule` run in the mode that holds now. JAX may call it much later, in another."""
    enabled = jax.enable_x64.value

    @functools.wraps(rule)
    def in_mode(*arguments: Any) -> Any:
        with jax.enable_x64(enabled):
            return rule(*arguments)

    return in_mode
