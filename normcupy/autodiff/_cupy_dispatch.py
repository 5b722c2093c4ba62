"""Makes CuPy's functions take traced values while a function is being differentiated.

NumPy's functions ask their arguments, through `__array_function__`. Of CuPy's only the ufuncs do,
so the other names of the `cupy` module are wrapped for that time, and put back after it.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from normcupy.autodiff._arrays import array_module
from normcupy.autodiff._functions import FUNCTIONS
from normcupy.autodiff._traced import has_traced, untraced

_lock = threading.Lock()
_originals: dict[tuple[Any, str], Any] = {}  # by module and name
_users = 0  # differentiations in progress, on all threads


@functools.lru_cache(maxsize=1024)
def _dispatching(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        function = ours if has_traced((*arguments, *options.values())) else original
        return function(*arguments, **options)

    return call


def _get_array_module(*arrays: Any) -> Any:
    return array_module(*map(untraced, arrays))


@contextlib.contextmanager
def dispatching() -> Iterator[None]:
    global _users
    cupy = sys.modules.get("cupy")
    if cupy is None:
        yield
        return
    with _lock:
        if not _users:
            for path, ours in (FUNCTIONS | {"get_array_module": _get_array_module}).items():
                *submodules, name = path.split(".")
                module = functools.reduce(getattr, submodules, cupy)
                original = vars(module).get(name)
                if original is not None and not isinstance(original, cupy.ufunc):
                    _originals[module, name] = original
                    setattr(module, name, _dispatching(original, ours))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                for (module, name), original in _originals.items():
                    setattr(module, name, original)
                _originals.clear()
