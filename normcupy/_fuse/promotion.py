"""The dtype that each framework gives to arithmetic on two values."""

import enum
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from normcupy._base.dtypes import FLOATS, INTEGERS, NUMPY_DTYPES, UNSIGNED, dtype_name
from normcupy._frameworks.lazy_torch import clamp_passes_at_bound


class Form(enum.Enum):
    NUMBER = enum.auto()  # Python's own, which is weak in every framework
    SCALAR = enum.auto()  # NumPy's, which only torch takes as weak
    WEAK_ARRAY = enum.auto()  # what JAX has made of a Python number
    ARRAY = enum.auto()


class Type(NamedTuple):
    dtype: str
    form: Form = Form.ARRAY
    ndim: int = 0

    @property
    def is_array(self) -> bool:
        return self.form in (Form.WEAK_ARRAY, Form.ARRAY)

    @property
    def category(self) -> int:
        """Bools rank below integers, and those below floats."""
        return 2 if self.dtype in FLOATS else int(self.dtype in INTEGERS)


_PYTHON_TYPES, _PYTHON_DTYPES = (bool, int, float), ("bool", "int64", "float64")


def number_type(value: Any) -> Type | None:
    """Gives a real number's type, or None for any other value."""
    if isinstance(value, np.generic):
        name = dtype_name(value.dtype)
        return Type(name, Form.SCALAR) if name in (*FLOATS, *INTEGERS, "bool") else None
    pairs = zip(_PYTHON_TYPES, _PYTHON_DTYPES, strict=True)
    return next((Type(name, Form.NUMBER) for kind, name in pairs if isinstance(value, kind)), None)


def _in_numpy(types: Sequence[Type]) -> str:
    """Gives NumPy's common dtype. NumPy's operators promote pairs that its `result_type` refuses,
    as bfloat16 with float16."""
    category = max(each.category for each in types)
    strong = [each for each in types if each.form != Form.NUMBER]
    if all(each.category < category for each in strong):
        return _PYTHON_DTYPES[category]
    samples = (np.ones(1, NUMPY_DTYPES[each.dtype]) for each in strong)
    return dtype_name(functools.reduce(operator.mul, samples).dtype)


class Promotion:
    """NumPy's rules, which are CuPy's too."""

    has_updates_in_place = True
    compares_integers_exactly = True  # torch and JAX first wrap both to their common dtype.

    def __init__(self) -> None:
        # The framework's settings that an answer has depended on: how to read each, and its value.
        self.settings: dict[Callable[[], Any], Any] = {}
        self.depends_on_device = False

    def widened(self, of: Type) -> Type:
        """The type of a power, a reciprocal or a sum, from what it would be without autocast."""
        return of

    def splits_ties(self, are_numbers: bool) -> bool:
        """Whether `clip` shares the gradient at a bound with that bound."""
        return False

    def passes_at_bound(self) -> bool:
        """Whether `clip` otherwise gives x the gradient at a bound."""
        return True

    def _of_arrays(self, types: Sequence[Type]) -> tuple[str, Form]:
        return _in_numpy(types), Form.ARRAY

    def common(self, types: Sequence[Type]) -> Type:
        if any(each.is_array for each in types):
            return Type(*self._of_arrays(types), max(each.ndim for each in types))
        has_scalar = any(each.form == Form.SCALAR for each in types)
        return Type(_in_numpy(types), Form.SCALAR if has_scalar else Form.NUMBER)

    def _quotient(self, dtype: str) -> str:
        return "float64"

    def inexact(self, of: Type) -> Type:
        """The type of a quotient, from the common type of its operands."""
        if of.dtype in FLOATS:
            return of
        return of._replace(dtype=self._quotient(of.dtype) if of.is_array else "float64")

    def of_sum(self, dtype: str) -> str:
        if dtype in FLOATS:
            return dtype
        return self.held("uint64" if dtype in UNSIGNED else "int64")

    def held(self, dtype: str) -> str:
        """The dtype that an array gets when it asks for this one."""
        return dtype

    def native(self, dtype: str) -> Any:
        return NUMPY_DTYPES[dtype]


class TorchPromotion(Promotion):
    compares_integers_exactly = False

    def __init__(self, is_cuda: bool) -> None:
        super().__init__()
        self._is_cuda, torch = is_cuda, sys.modules["torch"]
        # The function may change these while it runs, and its guards see them as they were before.
        reads = torch.get_default_dtype, torch.is_autocast_enabled, torch.is_grad_enabled
        self.at_start = {read: read() for read in reads}

    def setting(self, name: str) -> Any:
        """Gives the present answer of torch's function of this name, and has it guarded."""
        read = getattr(sys.modules["torch"], name)
        self.settings[read] = self.at_start[read]
        return read()

    def widened(self, of: Type) -> Type:
        """Only CUDA's autocast widens these, and `is_autocast_enabled()` asks about that one."""
        is_narrow = of.is_array and of.dtype in ("float16", "bfloat16")
        if not (is_narrow and self.setting("is_autocast_enabled")):
            return of
        self.depends_on_device = True
        return of._replace(dtype="float32") if self._is_cuda else of

    def _of_arrays(self, types: Sequence[Type]) -> tuple[str, Form]:
        """The operands of the highest category decide the dtype. Among them, tensors with axes come
        first, and numbers last. torch takes a NumPy bool for a float."""
        category = max(2 if t[:2] == ("bool", Form.SCALAR) else t.category for t in types)
        tensors = [each for each in types if each.is_array and each.category == category]
        if not tensors:
            return self._quotient("int64") if category == 2 else "int64", Form.ARRAY
        deciding = [each for each in tensors if each.ndim] or tensors
        dtypes = (self.native(each.dtype) for each in deciding)
        return dtype_name(functools.reduce(sys.modules["torch"].promote_types, dtypes)), Form.ARRAY

    def _quotient(self, dtype: str) -> str:
        return dtype_name(self.setting("get_default_dtype"))

    def splits_ties(self, are_numbers: bool) -> bool:
        return not (are_numbers or self.passes_at_bound())

    def passes_at_bound(self) -> bool:
        return clamp_passes_at_bound()

    def of_sum(self, dtype: str) -> str:
        return dtype if dtype in FLOATS else "int64"

    def native(self, dtype: str) -> Any:
        return getattr(sys.modules["torch"], dtype)


class JaxPromotion(Promotion):
    has_updates_in_place = compares_integers_exactly = False

    def __init__(self) -> None:
        super().__init__()
        self._dtypes = sys.modules["jax"].dtypes
        read = functools.partial(getattr, sys.modules["jax"].enable_x64, "value")
        self.settings = {read: read()}

    def _of_arrays(self, types: Sequence[Type]) -> tuple[str, Form]:
        weak = Form.NUMBER, Form.WEAK_ARRAY
        given = (_PYTHON_TYPES[t.category] if t.form in weak else self.held(t.dtype) for t in types)
        dtype, is_weak = self._dtypes.result_type(*given, return_weak_type_flag=True)
        return dtype_name(dtype), Form.WEAK_ARRAY if is_weak else Form.ARRAY

    def splits_ties(self, are_numbers: bool) -> bool:
        return True

    def _quotient(self, dtype: str) -> str:
        return self.held("float64" if dtype in ("int64", "uint64") else "float32")

    def held(self, dtype: str) -> str:
        return dtype_name(self._dtypes.canonicalize_dtype(self.native(dtype)))


def promotion_among(frameworks: Sequence[str], is_cuda: bool) -> Promotion:
    """Chooses the rules for these frameworks' arrays. NumPy's and CuPy's arrays defer to the other
    frameworks'."""
    chosen = next((each for each in frameworks if each in ("torch", "jax")), None)
    if chosen == "torch":
        return TorchPromotion(is_cuda)
    return JaxPromotion() if chosen else Promotion()
