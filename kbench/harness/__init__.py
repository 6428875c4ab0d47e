"""What a benchmark's author needs. Nothing here imports asv."""

from .benchmark import Benchmark, series
from .devices import require_large
from .errors import Skip, WrongResultError
from .kernel_benchmark import KernelBenchmark, checked_call
from .library import lazy_import, newer_options
from .timing import Sampler, compilation, dispatch_only, measured_by, to_completion
from .workload import DType, FloatDType, Shape, Size, Spec, Workload

__all__ = [
    "Benchmark",
    "DType",
    "FloatDType",
    "KernelBenchmark",
    "Sampler",
    "Shape",
    "Size",
    "Skip",
    "Spec",
    "Workload",
    "WrongResultError",
    "checked_call",
    "compilation",
    "dispatch_only",
    "lazy_import",
    "measured_by",
    "newer_options",
    "require_large",
    "series",
    "to_completion",
]
