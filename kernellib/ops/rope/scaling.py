"""Frequencies from `theta` and a Hugging Face `rope_scaling` mapping."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Scaling: TypeAlias = tuple[tuple[str, Any], ...]

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
}
_YARN_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def _require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python or NumPy number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")


def freeze(scaling: Mapping[str, Any] | None, theta: float) -> Scaling:
    """Checks both arguments, and keeps the entries that matter in a hashable form."""
    if type(theta) is not float or not 0 < theta < math.inf:
        _require_positive("theta", theta)
    if scaling is None:
        return ()
    if not isinstance(scaling, Mapping):
        raise TypeError(f"scaling must be a rope_scaling mapping, got {scaling!r}")
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind not in _REQUIRED:
        raise ValueError(f"scaling's rope_type must be one of {tuple(_REQUIRED)}, got {kind!r}")
    if missing := [key for key in _REQUIRED[kind] if scaling.get(key) is None]:
        raise ValueError(f"scaling of type {kind!r} needs {missing}, got only {list(scaling)}")
    if scaling.get("rope_theta", theta) != theta:
        raise ValueError(f"scaling has rope_theta={scaling['rope_theta']}, but theta={theta}")
    if kind == "yarn" and theta == 1:
        raise ValueError("scaling of type 'yarn' needs a theta other than 1")
    # As in Hugging Face's reader, an option that is 0 or None is not set.
    options = [key for key in _YARN_OPTIONS if kind == "yarn" and scaling.get(key)]
    kept = {key: scaling[key] for key in (*_REQUIRED[kind], *options)}
    for key, value in kept.items():
        _require_positive(f"scaling[{key!r}]", value)
    if kind == "llama3" and kept["high_freq_factor"] < kept["low_freq_factor"]:
        raise ValueError(f"scaling's high_freq_factor must be at least low_freq_factor, got {kept}")
    return (("type", kind), ("truncate", bool(scaling.get("truncate", True))), *kept.items())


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
