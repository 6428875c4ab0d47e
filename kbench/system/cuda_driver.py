"""Asks NVIDIA's driver which devices a CUDA program would get.

Only the driver knows their order and a MIG instance's profile. It is loaded in a process of its
own, since a process that has initialised it cannot fork.
"""

import ctypes
import dataclasses
import functools
import json
import subprocess
import sys
from collections.abc import Mapping

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR, in cuda.h.
CAPABILITY = (75, 76)
COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE. Mode 0 lets processes share a device.
UUID = "cuDeviceGetUuid_v2"  # Of a MIG instance, where the first version gives its card's.
SECONDS_TO_ANSWER = 120


@dataclasses.dataclass(frozen=True)
class Answer:
    # Of the visible devices, in CUDA's order.
    names: list[str] = dataclasses.field(default_factory=list)
    oldest_capability: float = 0.0
    cuda: int = 0  # The newest major release of CUDA that the driver runs.
    is_exclusive: bool = False
    uuids: list[str] = dataclasses.field(default_factory=list)
    error: str = ""


def _query() -> Answer:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *args: object) -> None:
        if status := getattr(driver, function)(*args):
            name = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(name))
            raise OSError(f"{function} gave {name.value.decode() if name.value else status}")

    def integer(function: str, *args: int) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *args)
        return value.value

    call("cuInit", 0)
    names, capabilities, modes, uuids = [], [], [], []
    for ordinal in range(integer("cuDeviceGetCount")):
        device, name = integer("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        names.append(name.value.decode())
        major, minor = (integer("cuDeviceGetAttribute", part, device) for part in CAPABILITY)
        capabilities.append(major + minor / 10)
        modes.append(integer("cuDeviceGetAttribute", COMPUTE_MODE, device))
        if hasattr(driver, UUID):  # A driver that lacks it is too old for JAX, as we later say.
            uuid = ctypes.create_string_buffer(16)
            call(UUID, uuid, device)
            uuids.append(uuid.raw.hex())
    cuda = integer("cuDriverGetVersion") // 1000
    return Answer(names, min(capabilities, default=0.0), cuda, any(modes), uuids)


@functools.cache
def _ask(variables: frozenset[tuple[str, str]]) -> Answer:
    command = [sys.executable, "-I", "-S", __file__]
    try:
        done = subprocess.run(
            command, env=dict(variables), capture_output=True, text=True, timeout=SECONDS_TO_ANSWER
        )
    except subprocess.TimeoutExpired:
        return Answer(error=f"no answer in {SECONDS_TO_ANSWER} s")
    if done.returncode:
        return Answer(error=(done.stderr.splitlines() or [f"exit status {done.returncode}"])[-1])
    return Answer(**json.loads(done.stdout.splitlines()[-1]))


def ask(environ: Mapping[str, str]) -> Answer:
    """What a program with these variables would see."""
    return _ask(
        frozenset(item for item in environ.items() if item[0].startswith(("CUDA_", "LD_", "NV")))
    )


if __name__ == "__main__":
    print(json.dumps(vars(_query())))
