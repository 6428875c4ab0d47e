"""Reads the `rope_parameters` mapping of a transformers configuration."""

import functools
import math
import numbers
import sys
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from kernellib.backends import checks

Scaling: TypeAlias = tuple[tuple[str, Any], ...]

ORIGINAL, LONGEST = "original_max_position_embeddings", "max_position_embeddings"
PARTIAL = "partial_rotary_factor"
_USUAL_THETA = 10000.0
_UNSET_WHEN_ZERO = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# For each type: the keys that it needs, and those that it may have.
_KEYS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor", LONGEST), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL), ()),
    "yarn": (("factor", ORIGINAL), ("attention_factor", "truncate", *_UNSET_WHEN_ZERO)),
    "longrope": (("short_factor", "long_factor", "factor", ORIGINAL), ("attention_factor",)),
    "proportional": ((), ("factor",)),
    "mrope": (("mrope_section",), ()),
}
_OF_EVERY_TYPE = ("rope_theta", PARTIAL, LONGEST, "mrope_section", "mrope_interleaved")


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python or NumPy number, got {value!r}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} must fit a float, got an integer of {value.bit_length()} bits")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


def _listed(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | np.ndarray):
        raise TypeError(f"{name} must be a list of numbers, got {value!r}")
    return list(value)


def _read(key: str, value: Any) -> Any:
    name = f"scaling[{key!r}]"
    if key in ("truncate", "mrope_interleaved"):
        return checks.as_flag(name, value)
    if key in ("short_factor", "long_factor"):
        return tuple(_positive(name, each) for each in _listed(name, value))
    if key == "mrope_section":
        counts = tuple(checks.as_integer(name, each) for each in _listed(name, value))
        if len(counts) != 3 or min(counts) < 0:
            raise ValueError(f"{name} must be three counts of pairs, got {value!r}")
        return counts
    return _positive(name, value)


@functools.cache
def _warn_once(kind: str, key: Any) -> None:
    warnings.warn(f"rope of type {kind!r} does not use scaling[{key!r}]", stacklevel=4)


def _kind(given: dict[str, Any]) -> str:
    if layers := [key for key, value in given.items() if isinstance(value, Mapping)]:
        raise ValueError(f"scaling has a mapping for each of the layer types {layers}; pass one")
    is_plain = given.keys() <= {*_OF_EVERY_TYPE}
    kind = given.pop("rope_type", given.get("type", "default" if is_plain else None))
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ValueError(f"scaling's rope_type must be one of {tuple(_KEYS)}, got {kind!r}")
    # transformers keeps the older key, and calls "mrope" "default".
    if given.get("type") in (kind, "mrope"):
        del given["type"]
    return kind


def _complete(kind: str, kept: dict[str, Any], seq_len: int | None) -> None:
    """Adds what transformers takes from the model's configuration, and from the sequence."""
    needed = _KEYS[kind][0]
    if ORIGINAL in needed and LONGEST in kept:
        kept.setdefault(ORIGINAL, kept[LONGEST])
        if kind != "llama3":
            kept.setdefault("factor", kept[LONGEST] / kept[ORIGINAL])
    if kind == "longrope" and "attention_factor" in kept:
        kept.setdefault("factor", 1.0)
    if missing := [key for key in needed if key not in kept]:
        implied = {ORIGINAL} if kind == "llama3" else {ORIGINAL, "factor"}
        hint = f" or {LONGEST!r}" if ORIGINAL in needed and implied >= {*missing} else ""
        raise ValueError(f"scaling of type {kind!r} needs {missing}{hint}, got only {list(kept)}")
    if kind in ("dynamic", "longrope"):
        if seq_len is None:
            raise ValueError(f"scaling of type {kind!r} needs seq_len, the last position plus one")
        # Lengths that give the same frequencies share one compiled program.
        if kind == "dynamic":
            kept["stretch"] = max(_positive("seq_len", seq_len) / kept[LONGEST], 1.0)
        else:
            kept["is_long"] = seq_len > kept[ORIGINAL]


def freeze(
    scaling: Mapping[str, Any] | None, theta: float | None, seq_len: int | None = None
) -> tuple[Scaling, float]:
    """Checks the arguments, and gives the entries that matter in a hashable form, and theta."""
    if theta is not None and (type(theta) is not float or not 0 < theta < math.inf):
        theta = _positive("theta", theta)
    if seq_len is not None and (seq_len := checks.as_integer("seq_len", seq_len)) < 1:
        raise ValueError(f"seq_len must be positive, got {seq_len}")
    if scaling is None:
        return (), theta or _USUAL_THETA
    if not isinstance(scaling, Mapping):
        raise TypeError(f"scaling must be a rope_parameters mapping, got {scaling!r}")
    given = {key: value for key, value in scaling.items() if value is not None}
    kind = _kind(given)
    if kind == "yarn":
        given = {key: x for key, x in given.items() if key not in _UNSET_WHEN_ZERO or x != 0}
        given["truncate"] = scaling.get("truncate", True) or False
    used = (*_KEYS[kind][0], *_KEYS[kind][1], *_OF_EVERY_TYPE)
    kept = {key: _read(key, given.pop(key)) for key in used if key in given}
    _complete(kind, kept, seq_len)
    own_theta = kept.pop("rope_theta", theta or _USUAL_THETA)
    if theta not in (None, own_theta):
        raise ValueError(f"scaling has rope_theta={scaling['rope_theta']}, but theta={theta}")
    if kind == "yarn" and own_theta == 1:
        raise ValueError("scaling of type 'yarn' needs a theta other than 1")
    if kind == "longrope" and kept[ORIGINAL] <= 1:
        raise ValueError(f"scaling of type 'longrope' needs an {ORIGINAL} above 1")
    if kind == "llama3" and kept["high_freq_factor"] < kept["low_freq_factor"]:
        raise ValueError(f"scaling's high_freq_factor must be at least low_freq_factor, got {kept}")
    for key in given:
        _warn_once(kind, key)
    return (("type", kind), *kept.items()), own_theta
