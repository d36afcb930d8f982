"""Checking and showing arguments. Errors are worded alike everywhere: the rule, then the value received."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor


def list_settings(layer: Any) -> str:
    """A layer's `extra_repr`: its plain attributes."""
    settings = {name: value for name, value in vars(layer).items() if name[0] != "_" and name != "training"}
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number from 0 to 1, got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return float(value)


def check_pair(name: str, value: int | Sequence[int]) -> tuple[int, int]:
    """Read one count, or (rows, columns), as (rows, columns)."""
    pair = value if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be an int or (rows, columns), got {value!r}")
    return check_count(name, pair[0]), check_count(name, pair[1])


def check_tensor(name: str, value: object, *layouts: str, floating: bool = True) -> None:
    """Require a tensor with the rank of one of `layouts`, each written like "(B, N, C)"."""
    shapes, ranks = " or ".join(layouts), [layout.count(",") + 1 for layout in layouts]
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor of shape {shapes}, got {type(value).__name__}")
    if value.ndim not in ranks:
        too_many = "fold the frames or other extra axes into the batch: x.flatten(0, 1)"
        fix = too_many if value.ndim > max(ranks) else "a single sample needs a batch axis: x[None]"
        raise ValueError(f"{name} must have shape {shapes}, got {tuple(value.shape)}; {fix}")
    if floating and not value.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {value.dtype}; convert it with .float()")


def check_channels(x: Tensor, axis: int, in_channels: int) -> Tensor:
    if x.shape[axis] != in_channels:
        fix = "match in_channels, or give the map's layout as input_fmt"
        raise ValueError(f"input must have {in_channels} channels, got {x.shape[axis]}; {fix}")
    return x
