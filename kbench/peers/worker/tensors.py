"""Arrays to and from PyTorch. Imported only where it is installed."""

import warnings
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
# PyTorch cannot compute with these, and so gets the narrowest dtype that holds their values.
_WIDENED = {
    "int4": "int8",
    "uint4": "uint8",
    "float4_e2m1fn": "float8_e4m3fn",
    "float8_e8m0fnu": "float32",
}

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")


def is_usable() -> bool:
    """Whether PyTorch can run on the device that JAX is measured on."""
    return DEVICE == "cpu" or (DEVICE == "cuda" and torch.cuda.is_available())


def to_tensor(array: np.ndarray) -> Any:
    array = array.astype(_WIDENED.get(array.dtype.name, array.dtype), copy=False)
    bits = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
    return bits.view(getattr(torch, array.dtype.name)).to(DEVICE, copy=True)


def to_numpy(tensor: Any) -> np.ndarray:
    return cast(
        np.ndarray, (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
    )


def finish(call: Callable[[], Any]) -> Any:
    result = call()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result
