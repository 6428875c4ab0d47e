"""Which implementation runs an op on a platform, and why."""

import dataclasses
import importlib
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Literal, TypeAlias, TypeVar, get_args

from kernellib.backends.checks import Tiles
from kernellib.backends.errors import UnsupportedError
from kernellib.backends.native import ffi
from kernellib.backends.tuning import Entry, pass_over

Implementation: TypeAlias = Literal["xla", "native", "mosaic_tpu", "mosaic_gpu"]
T = TypeVar("T")

KERNELS = {"cpu": "native", "tpu": "mosaic_tpu", "cuda": "mosaic_gpu"}
_PLATFORMS = {implementation: platform for platform, implementation in KERNELS.items()}
_FORCE = "KERNELLIB_IMPLEMENTATION"


@dataclasses.dataclass(frozen=True)
class Choice:
    """The implementation that one op takes, and why."""

    op: str
    implementation: str
    reason: str


def check_implementation(implementation: str | None) -> None:
    if implementation is not None and implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be None or one of {get_args(Implementation)}, "
            f"got {implementation!r}"
        )


def _xla_is_forced() -> bool:
    value = os.environ.get(_FORCE, "")
    if value not in ("", "xla"):
        raise ValueError(f"{_FORCE} must be 'xla' or unset, got {value!r}")
    return value == "xla"


def _load(package: str, implementation: str, platform: str, interpret: bool) -> ModuleType:
    name = f"{package}.{implementation}"
    if importlib.util.find_spec(name) is None:
        raise UnsupportedError("the op has no such kernel")
    needed = "cpu" if interpret else _PLATFORMS.get(implementation, platform)
    if platform != needed:
        hint = " outside kernellib.interpret()" if platform == "cpu" else ""
        raise UnsupportedError(
            f"it runs on {needed}, and the call is compiled for {platform}{hint}"
        )
    if implementation == "native":
        ffi.load(package)
    # Imported late, because Pallas is slow to import and a CPU never needs it.
    return importlib.import_module(name)


def select(
    op: str,
    package: str,
    requested: str | None,
    platform: str,
    interpret: bool,
    attempt: Callable[[str, ModuleType, Tiles], T],
    measured: Entry | None = None,
    why_xla_is_faster: str | None = None,
) -> tuple[T, Choice]:
    """Calls `attempt` with an implementation's name, module and tuned tiles, until one serves."""

    def take(implementation: str, reason: str, tiles: Tiles = ()) -> tuple[T, Choice]:
        try:
            module = _load(package, implementation, platform, interpret)
            result = attempt(implementation, module, tiles)
        except UnsupportedError as error:
            raise UnsupportedError(f"{implementation} cannot serve {op}: {error}") from None
        return result, Choice(op, implementation, reason)

    if requested is not None:
        return take(requested, "named by the caller")
    if _xla_is_forced():
        return take("xla", f"forced by {_FORCE}")
    if measured:
        tiles = f", with tiles {dict(measured.tiles)}" if measured.tiles else ""
        reason = f"measured fastest{tiles}, by the tuning table {measured.table}"
        try:
            check_implementation(measured.implementation)
            return take(measured.implementation, reason, measured.tiles)
        except (ValueError, TypeError) as error:  # A refusal, or an entry that is damaged.
            pass_over(measured.table, f"its entry for {op} cannot be followed: {error}")
    if platform != "cpu":
        return take("xla", f"the default for {platform}, where no tuning table chooses another")
    if why_xla_is_faster:
        return take("xla", why_xla_is_faster)
    try:
        return take("native", "the tuned kernel for cpu")
    except UnsupportedError as error:
        return take("xla", str(error))
