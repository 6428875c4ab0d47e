"""What a table of times was measured on."""

import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import jax

from ...system.labels import LabelRules

PACKAGES = (
    "jax",
    "jaxlib",
    "libtpu",
    "numpy",
    "scipy",
    "torch",
    "triton",
    "tokamax",
    "llama_cpp_python",
)


def describe(rules: LabelRules, variables: Mapping[str, str]) -> dict[str, Any]:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    plugins = sorted(name for name in installed if name.startswith("jax") and "plugin" in name)
    device = jax.devices()[0]
    return {
        "device": device.device_kind,
        "runtime": " ".join(device.client.platform_version.split()),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in (*PACKAGES, *plugins) if name in installed},
        "variables": rules.shown(rules.recorded(variables)),
    }
