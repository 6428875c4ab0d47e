"""The flags of `asv run`, and of the other commands that measure."""

import argparse
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

QUICK = {"number": 1, "repeat": 1, "warmup_time": 0}


def _milliseconds() -> int:
    return round(1000 * time.time())


@dataclasses.dataclass(frozen=True)
class Options:
    """Most have the names that asv gives them."""

    range_spec: str | list[str] | None = None
    steps: int | None = None
    date_period: float | None = None
    bench: list[str] | None = None
    attribute: Mapping[str, Any] | None = None
    parallel: int = 1
    show_stderr: bool = False
    quick: bool = False
    profile: bool = False
    env_spec: list[str] | None = None
    set_commit_hash: str | None = None
    dry_run: bool = False
    machine: str | None = None
    _machine_file: str | None = None
    skip_successful: bool = False
    skip_failed: bool = False
    skip_existing_commits: bool = False
    record_samples: bool = False  # Samples are always recorded,
    interleave_rounds: bool | None = False  # and always interleaved.
    append_samples: bool = False
    pull: bool = True
    launch_method: str | None = None
    durations: float = 0
    whole_processes: bool = False
    began: int = dataclasses.field(default_factory=_milliseconds)
    resumes: bool = False  # It keeps what a run that began at the same time has stored.

    @classmethod
    def of_asv_run(cls, args: argparse.Namespace) -> "Options":
        names = vars(args).keys() & {field.name for field in dataclasses.fields(cls)}
        return cls(
            range_spec=args.range,
            skip_successful=args.skip_existing_successful or args.skip_existing,
            skip_failed=args.skip_existing_failed or args.skip_existing,
            pull=not args.no_pull,
            **{name: getattr(args, name) for name in names},
        )

    @property
    def attributes(self) -> dict[str, Any]:
        """What every benchmark's own attributes are replaced with."""
        return {**(self.attribute or {}), **(QUICK if self.quick else {})}
