"""The description of one kernel workload, shared by the benchmarks and by every other tool."""

import abc
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from . import versioning
from .errors import WrongResultError
from .peers import Peers, Target, Yardsticks

Spec = jax.ShapeDtypeStruct
Size = Annotated[int, 1]  # The annotation is the least value that the manifest may give.
Count = Annotated[int, 0]
Shape = tuple[Size, ...]
DType = Literal[
    "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "int32"
]  # fmt: skip
FloatDType = Literal["float32", "bfloat16", "float16"]
TileGrid = Mapping[str, Sequence[int]]

BASELINE, DEFAULT = "baseline", "default"
# Members that cannot change a measurement, and so are left out of the code's fingerprint.
UNMEASURED = frozenset(
    {"implementations", "project", "with_scratch", "choices", "jax_peers"}
    | {"headline", "tile_choices", "tunings", "store_tuning"}
    | {"reference", "tolerance", "comparable", "flops", "bytes_moved", "validate", "is_large"}
    | {"numpy_peers", "torch_peers", "targets", "yardsticks", "grown", "swept", "argument_names"}
    | {"further_swept", "swept_rivals"}
)
MOST_AXES, MOST_ELEMENTS = 16, 2**34  # Of any one array.
_CHUNK = 1 << 16  # Elements compared at a time, so that the temporaries stay in cache.


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload(abc.ABC):
    """One `[op.label]` entry of workloads.toml. A subclass's annotated fields are its keys."""

    op: ClassVar[str]
    # The name under which `kbench peers` lists the project's own kernels.
    project: ClassVar[str] = "ours"
    # The implementations that `kernel` accepts, each with its platform, or None for any.
    implementations: ClassVar[Mapping[str, str | None]] = {}
    # The label of the workload that `kbench check` times and tunes first.
    headline: ClassVar[str] = ""
    # For `kbench tune`, by implementation: the sizes to try for each tile, or several such grids.
    tile_choices: ClassVar[Mapping[str, TileGrid | Sequence[TileGrid]]] = {}
    # The implementations whose memory outside XLA `scratch_bytes` counts.
    with_scratch: ClassVar[tuple[str, ...]] = ()
    # The first `donated` arguments are donated, and the first outputs take their places.
    donated: ClassVar[int] = 0
    # Methods that are written in plain JAX and take the kernel's arguments.
    baselines: ClassVar[tuple[str, ...]] = (BASELINE,)
    # The speed targets on a CPU, by label.
    targets: ClassVar[Mapping[str, Sequence[Target]]] = {}
    # How many shapes `kbench peers --sweep` draws beyond the op's equal share.
    further_swept: ClassVar[int] = 0

    label: str
    large: bool = False
    use: Literal["kernel", "overhead", "sharded", "odd"] = "kernel"

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @abc.abstractmethod
    def arguments(self) -> tuple[Spec, ...]:
        """The shape and dtype of each argument. Allocates nothing."""

    @abc.abstractmethod
    def kernel(self, *args: Any, **options: Any) -> Any:
        """The call under test. `options` holds `implementation`, which is None for the default."""

    @abc.abstractmethod
    def baseline(self, *args: Any) -> Any:
        """Computes the same result in plain JAX."""

    @abc.abstractmethod
    def reference(self, *inputs: Any, **unused: Any) -> Any:
        """The right result, an array or a tuple of them, from NumPy in float64."""

    @abc.abstractmethod
    def flops(self) -> int:
        """The number of floating-point operations that the result needs."""

    def argument_names(self) -> Sequence[str]:
        """What the site calls each argument. By default, the names that `kernel` gives them."""
        parameters = inspect.signature(self.kernel).parameters.values()
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    def eager_call(self, args: Sequence[Any]) -> Callable[[], Any]:
        """A repeatable call of the kernel outside jit, as a user would write it."""
        return self.repeatable(self.kernel, args)

    def bytes_moved(self) -> int:
        """The minimum memory traffic. By default, the size of all arguments and outputs."""
        outputs = jax.tree.leaves(jax.eval_shape(self.baseline, *self.arguments()))
        return sum(map(nbytes, [*self.arguments(), *outputs]))

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Random arguments: by default, normal values of unit scale."""
        return tuple(normal(rng, spec) for spec in self.arguments())

    def variations(self, args: Sequence[Any]) -> list[Sequence[Any]]:
        """The arguments of successive timed calls, where they should not all be the same."""
        return [args]

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        """The absolute and the relative error allowed. By default, none."""
        return 0.0, 0.0

    def comparable(self, result: Any) -> list[np.ndarray]:
        """A result of the kernel or the baseline, in the form that `reference` gives."""
        return [np.asarray(leaf) for leaf in jax.tree.leaves(result)]

    def sharded_axes(self) -> tuple[int | None, ...]:
        """For each argument, the axis to shard over devices, or None to replicate it."""
        return (0,) * len(self.arguments())

    def validate(self) -> None:
        """Raises ValueError if the entry's values do not fit together."""
        return None

    def is_large(self, implementation: str | None) -> bool:
        return self.large

    def choices(self, implementation: str | None) -> dict[str, tuple[str, str]]:
        """For each op in the call, the implementation that the library chooses and why."""
        return {}

    def tunings(self, implementations: Sequence[str]) -> list[dict[str, Any]]:
        """The options of `kernel` that `kbench tune` tries. Empty without `store_tuning`."""
        if type(self).store_tuning is Workload.store_tuning:
            return []
        options: list[dict[str, Any]] = [{"implementation": name} for name in implementations]
        for name in self.tile_choices.keys() & set(implementations):
            grids = self.tile_choices[name]
            for grid in [grids] if isinstance(grids, Mapping) else grids:
                for sizes in itertools.product(*grid.values()):
                    tiles = dict(zip(grid, sizes, strict=True))
                    options.append({"implementation": name, "tiles": tiles})
        return options

    def store_tuning(self, options: Mapping[str, Any] | None, folder: Path) -> None:
        """Stores these options as the library's default for this call. None removes them."""
        raise NotImplementedError

    def scratch_bytes(self) -> int:
        """The total bytes that the library has allocated outside XLA so far."""
        raise NotImplementedError("with_scratch needs a scratch_bytes")

    def jax_peers(self, *args: Any, **unused: Any) -> Peers:
        """Yields a name and a call for the op in each other JAX library that is installed."""
        return iter(())

    def numpy_peers(self, *inputs: Any, **unused: Any) -> Peers:
        """The same for libraries that take NumPy arrays. Work that needs no data may come first."""
        return iter(())

    def torch_peers(self, *tensors: Any, **unused: Any) -> Peers:
        """The same for PyTorch. It is called only if PyTorch is installed."""
        return iter(())

    def yardsticks(self, contenders: Any) -> Yardsticks:
        """Further timings that `targets` compare with: a function for each, giving a sampler."""
        return {}

    def grown(self, factor: int) -> dict[str, Any] | None:
        """The keys to change for `factor` times the work, in `kbench peers --growth`."""
        return None

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> dict[str, Any] | None:
        """A random entry's keys. `size(most)` draws a length, and `pick(*options)` an option."""
        return None

    def swept_rivals(self, contenders: Any) -> Yardsticks:
        """Timings besides plain JAX's that a swept entry must keep up with, as in `yardsticks`."""
        return {}

    @classmethod
    def platforms(cls) -> dict[str, str | None]:
        return {**cls.implementations, DEFAULT: None}

    @classmethod
    def runnable(cls, platform: str) -> list[str]:
        """The implementations that run on a platform, with the platform-specific ones first."""
        specific = [name for name, needed in cls.implementations.items() if needed == platform]
        portable = [name for name, needed in cls.implementations.items() if not needed]
        return [*specific, *portable] or [DEFAULT]

    @property
    def name(self) -> str:
        return f"{self.op}.{self.label}"

    @property
    def arithmetic(self) -> str:
        """The dtype whose peak FLOP rate bounds this workload on the roofline."""
        return str(self.arguments()[0].dtype)

    @property
    def parameter(self) -> str:
        """The label and a hash of the entry's values, so that new values start a new series."""
        values = [
            (field.name, getattr(self, field.name))
            for field in dataclasses.fields(self)
            if field.name not in ("label", "large", "use")
            and getattr(self, field.name) != field.default
        ]
        return f"{self.label}@{versioning.digest(sorted(values), 6)}"

    @property
    def qualified_parameter(self) -> str:
        """`parameter` for a benchmark over several ops. It includes the op and its version."""
        version = workload_version(type(self))
        return f"{self.name}@{versioning.digest((self.parameter, version), 6)}"

    def inputs(self) -> tuple[np.ndarray, ...]:
        """Random arguments on the host, the same ones each time."""
        return self.draw(np.random.default_rng(0))

    def function(self, implementation: str | None, **options: Any) -> Callable[..., Any]:
        """The call for one of `implementations` or `baselines`, or for the default."""
        if implementation in self.baselines:
            return cast(Callable[..., Any], getattr(self, implementation))
        named = None if implementation == DEFAULT else implementation
        return functools.partial(self.kernel, implementation=named, **options)

    def jitted(self, implementation: str | None, **options: Any) -> Any:
        function = self.function(implementation, **options)
        return jax.jit(function, donate_argnums=tuple(range(self.donated)))

    def repeatable(self, function: Callable[..., Any], args: Sequence[Any]) -> Callable[[], Any]:
        """A call that can be made again and again: it feeds donated arguments back in."""
        if not self.donated and len(self.variations(args)) == 1:
            return functools.partial(function, *args)
        count = self.donated
        state = tuple(args[:count])
        rests = itertools.cycle([tuple(variation[count:]) for variation in self.variations(args)])

        def call() -> Any:
            nonlocal state
            result = function(*state, *next(rests))
            state = result[:count] if count else ()
            return result

        return call

    def expected(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.asarray(leaf) for leaf in jax.tree.leaves(self.reference(*inputs))]

    def check(
        self, result: Any, expected: Sequence[np.ndarray], implementation: str | None = None
    ) -> None:
        """Raises WrongResultError unless `result` matches `expected(inputs)`."""
        outputs = self.comparable(result)
        shapes, wanted = [array.shape for array in outputs], [array.shape for array in expected]
        who = f"{self.name} ({implementation or 'default'})"
        if shapes != wanted:
            raise WrongResultError(f"{who} gave shapes {shapes}, not {wanted}")
        for number, (got, want) in enumerate(zip(outputs, expected, strict=True)):
            index = _first_mismatch(got, want, *self.tolerance(implementation))
            if index is not None:
                raise WrongResultError(
                    f"{who}: output {number} is {got[index]} at {index}, not {want[index]}"
                )


def workload_name(cls: type[Workload]) -> str:
    """The name of a workload class in versions.toml."""
    return f"workloads.{cls.op}"


def workload_version(cls: type[Workload]) -> str:
    return versioning.version(cls, workload_name(cls), UNMEASURED.__contains__)


def _first_mismatch(
    got: np.ndarray, want: np.ndarray, atol: float, rtol: float
) -> tuple[int, ...] | None:
    flat_got, flat_want = got.reshape(-1), want.reshape(-1)
    exact = want.dtype.kind in "biu" or not (atol or rtol)
    for start in range(0, got.size, _CHUNK):
        b = flat_want[start : start + _CHUNK]
        a = flat_got[start : start + _CHUNK]
        a = a if a.dtype.kind in "biu" else a.astype(np.promote_types(b.dtype, "f4"), copy=False)
        close = a == b if exact else np.abs(a - b) <= atol + rtol * np.abs(b)
        if not close.all():
            return tuple(map(int, np.unravel_index(start + int(close.argmin()), got.shape)))
    return None


def normal(rng: np.random.Generator, spec: Spec) -> np.ndarray:
    values = rng.standard_normal(spec.shape, np.float32)
    if spec.dtype in (jnp.int4, jnp.uint4):
        least = jnp.iinfo(spec.dtype).min  # type: ignore[no-untyped-call]
        return cast(np.ndarray, ((values * 3).clip(-8, 7).round() + 8 + least).astype(spec.dtype))
    if jnp.issubdtype(spec.dtype, jnp.integer):
        values = (values * 20).astype(np.int32)  # From a float, a negative number may not wrap.
    return cast(np.ndarray, values.astype(spec.dtype))


def require_within_limits(name: str, shape: Sequence[int]) -> None:
    if len(shape) > MOST_AXES:
        raise ValueError(f"{name} has {len(shape)} axes; the limit is {MOST_AXES}")
    if (size := math.prod(shape)) > MOST_ELEMENTS:
        raise ValueError(f"{name} has {size:,} elements; the limit is {MOST_ELEMENTS:,}")


def nbytes(spec: Any) -> int:
    return math.prod(spec.shape) * jax.dtypes.itemsize_bits(spec.dtype) // 8


def rounding(dtype: str) -> float:
    """The relative error of storing a right value in `dtype`: one unit in the last place."""
    return float(jnp.finfo(dtype).eps)  # type: ignore[no-untyped-call]
