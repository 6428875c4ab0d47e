"""Frequencies from `theta` and a Hugging Face `rope_scaling` mapping."""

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

_USUAL_THETA = 10000.0
_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
}
_YARN_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python or NumPy number, got {value!r}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} must fit a float, got an integer of {value.bit_length()} bits")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


@functools.cache
def _warn_once(kind: str, key: Any) -> None:
    warnings.warn(f"rope of type {kind!r} does not use scaling[{key!r}]", stacklevel=4)


def freeze(scaling: Mapping[str, Any] | None, theta: float | None) -> tuple[Scaling, float]:
    """Checks both arguments, and gives the entries that matter in a hashable form, and theta."""
    if theta is not None and (type(theta) is not float or not 0 < theta < math.inf):
        theta = _positive("theta", theta)
    if scaling is None:
        return (), theta or _USUAL_THETA
    if not isinstance(scaling, Mapping):
        raise TypeError(f"scaling must be a rope_scaling mapping, got {scaling!r}")
    given = {key: value for key, value in scaling.items() if value is not None}
    kind = given.pop("rope_type", given.get("type"))
    if kind not in _REQUIRED:
        raise ValueError(f"scaling's rope_type must be one of {tuple(_REQUIRED)}, got {kind!r}")
    if missing := [key for key in _REQUIRED[kind] if key not in given]:
        raise ValueError(f"scaling of type {kind!r} needs {missing}, got only {list(scaling)}")
    own_theta = _positive("scaling['rope_theta']", given.pop("rope_theta", theta or _USUAL_THETA))
    if theta not in (None, own_theta):
        raise ValueError(f"scaling has rope_theta={scaling['rope_theta']}, but theta={theta}")
    kept: dict[str, Any] = {"type": kind}
    if kind == "yarn":
        if own_theta == 1:
            raise ValueError("scaling of type 'yarn' needs a theta other than 1")
        kept["truncate"] = checks.as_flag("scaling['truncate']", scaling.get("truncate", True) or 0)
        given.pop("truncate", None)
        # As in Hugging Face's reader, these are not set when they are 0.
        given = {key: x for key, x in given.items() if key not in _YARN_OPTIONS[1:] or x != 0}
    for key in (*_REQUIRED[kind], _PARTIAL, *(_YARN_OPTIONS if kind == "yarn" else ())):
        if key in given:
            kept[key] = _positive(f"scaling[{key!r}]", given.pop(key))
    if kind == "llama3" and kept["high_freq_factor"] < kept["low_freq_factor"]:
        raise ValueError(f"scaling's high_freq_factor must be at least low_freq_factor, got {kept}")
    for key, value in given.items():
        if key != "type" or value != kind:
            _warn_once(kind, key)
    return tuple(kept.items()), own_theta


def turning_features(features: int, rotary_dim: int | None, scaling: Scaling) -> int:
    if (share := dict(scaling).get(_PARTIAL)) is None:
        return features if rotary_dim is None else rotary_dim
    count = int(features * share) if share <= 1 else None
    if count is None or count % 2 or rotary_dim not in (None, count):
        raise ValueError(
            f"scaling's {_PARTIAL}={share} must give an even part of the {features} features"
            + ("" if rotary_dim is None else f", and agree with rotary_dim={rotary_dim}")
        )
    return count


def frequencies_and_gain(
    theta: float, rotary_dim: int, scaling: Scaling
) -> tuple[tuple[float, ...], float]:
    config = dict(scaling)
    kind, factor = config.get("type"), config.get("factor", 1.0)
    base = float(theta) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    # Every type blends each frequency with its slowed form; they differ in the share kept as is.
    kept = np.zeros_like(base)
    if kind == "llama3":
        turns = base * config[_ORIGINAL] / math.tau
        kept = _ramp(turns, config["low_freq_factor"], config["high_freq_factor"])
    elif kind == "yarn":
        kept = 1 - _ramp(np.arange(len(base)), *_yarn_pairs(theta, rotary_dim, config))
    frequencies = base * (kept + (1 - kept) / factor)
    return tuple(frequencies.tolist()), _yarn_gain(config) if kind == "yarn" else 1.0


def _ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((values - low) / ((high - low) or 1e-3), 0, 1)


def _yarn_pairs(theta: float, rotary_dim: int, config: dict[str, Any]) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns over the original context."""
    low, high = (
        rotary_dim / 2 * math.log(config[_ORIGINAL] / (turns * math.tau), theta)
        for turns in (config.get("beta_fast", 32), config.get("beta_slow", 1))
    )
    if config["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, rotary_dim - 1)


def _yarn_gain(config: dict[str, Any]) -> float:
    if "attention_factor" in config:
        return float(config["attention_factor"])
    growth = 0.1 * math.log(max(config["factor"], 1))
    if "mscale" in config and "mscale_all_dim" in config:
        return (1 + growth * config["mscale"]) / (1 + growth * config["mscale_all_dim"])
    return 1 + growth
