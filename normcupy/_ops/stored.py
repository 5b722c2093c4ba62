"""A call's options as the text that exported programs hold.

The text is read back from files and its values configure kernels, so each value is checked as
strictly as a caller's argument.
"""

import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from normcupy._base.arguments import (
    choice,
    flag,
    integer,
    number,
)
from normcupy._base.dtypes import FLOATS, FP8_DTYPES
from normcupy._base.quantization import Quantization
from normcupy._formula.activations import ACTIVATIONS
from normcupy._formula.text import parse
from normcupy._ops.options import PACKINGS
from normcupy._ops.quantization.checks import checked_quantization


def damaged(text: str, reason: object) -> ValueError:
    return ValueError(
        f"the stored call {text!r:.200} is damaged, or was written by a later release of normcupy: "
        f"{reason!s:.200}"
    )


def _quantization(name: str, value: Any) -> Quantization | None:
    if not isinstance(value, list) or len(value) != len(Quantization._fields):
        raise TypeError(f"{name} is {value!r}; it must list a format's fields")
    return checked_quantization(value[:-1], value[-1])


def _replace_fp8_fields(fields: dict[str, Any]) -> None:
    """Formats 1 and 2 hold a `Quantization` as three options."""
    values, block, scale = (fields.pop(key, None) for key in ("fp8", "fp8_block", "fp8_scale"))
    if (values, block, scale) != (None, None, None):
        values = choice("fp8", values, FP8_DTYPES)
        fields["quantization"] = [*Quantization(values, block=block, number=scale)]


def _axes(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or not value:
        raise TypeError(f"{name} is {value!r}; it must list at least one axis")
    return tuple(integer(name, each) for each in value)


def _channel_axis(name: str, value: Any) -> int:
    if integer(name, value) not in (0, 1, -1):
        raise ValueError(f"{name} is {value}; it must be 0, 1 or -1")
    return value


def _formula(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; it must be a string")
    parse(value)
    return value


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    if not isinstance(value, list) or not all(isinstance(each, float) for each in value):
        raise TypeError(f"{name} is {value!r}; it must list floats")
    return tuple(value)


# A field that is not listed here is a bool.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "activation": partial(choice, allowed=ACTIVATIONS),
    "alpha": number,
    "axis": _axes,
    "batch": partial(integer, minimum=0),
    "channel_axis": _channel_axis,
    "dtype": partial(choice, allowed=FLOATS),
    "eps": partial(number, minimum=0),
    "formula": _formula,
    "groups": partial(integer, minimum=1),
    "limit": partial(number, minimum=0),
    "numbers": _numbers,
    "packing": partial(choice, allowed=PACKINGS),
    "quantization": _quantization,
    "rotary_dim": partial(integer, minimum=2),
    "up_offset": number,
    "weight_offset": number,
}


def encode(options: Any, wanted: tuple[str, ...]) -> str:
    defaults = options._field_defaults
    changed = {key: value for key, value in options._asdict().items() if value != defaults[key]}
    return json.dumps({**changed, "wanted": wanted}, separators=(",", ":"))


def decode(text: str, options_type: Any, outputs: Collection[str]) -> tuple[Any, tuple[str, ...]]:
    """Gives the stored options, and which of `outputs` are wanted."""
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or not isinstance(fields.get("wanted"), list):
            raise ValueError("it does not list the results that are wanted")
        wanted = tuple(choice("a wanted result", name, outputs) for name in fields.pop("wanted"))
        _replace_fp8_fields(fields)
        checked = {}
        for name, value in fields.items():
            if name not in options_type._fields:
                raise ValueError(f"this op has no option {name!r}")
            if value is not None or options_type._field_defaults[name] is not None:
                checked[name] = _CHECKS.get(name, flag)(name, value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise damaged(text, error) from None
    return options_type(**checked), wanted
