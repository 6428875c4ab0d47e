"""Everything that computes one workload, each checked against the reference before it is timed."""

import dataclasses
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ...harness import Sampler, Workload, data, device_time, to_completion
from ...harness.peers import JAX
from ...harness.workload import BASELINE
from ..protocol import HOST_CLOCK


def pytorch() -> Any:
    """The module `tensors`, if PyTorch is installed and can reach the device."""
    if importlib.util.find_spec("torch") is None:
        return None
    tensors = importlib.import_module(f"{__package__}.tensors")
    return tensors if tensors.is_usable() else None


def timed(call: Any, *args: Any, check: Callable[[Any], None] | None = None) -> Sampler:
    if os.environ.get(HOST_CLOCK):
        return to_completion(call, *args, check=check)
    return device_time.by_the_devices_clock(functools.partial(call, *args) if args else call, check)


class Contenders:
    timed = staticmethod(timed)

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.host = data.inputs(workload)
        self._expected = data.expected(workload, self.host)
        self.args = data.on_device(workload, self.host)

    def variant(self, **changes: Any) -> "Contenders":
        label = f"{self.workload.label}_variant"
        return Contenders(dataclasses.replace(self.workload, label=label, **changes))

    def jax_program(self, function: Callable[..., Any], implementation: str | None) -> Sampler:
        args = data.on_device(self.workload, self.host, self.args)
        check = functools.partial(
            self.workload.check, expected=self._expected, implementation=implementation
        )
        return timed(self.workload.repeatable(function, args), check=check)

    def jitted(self, implementation: str | None) -> Sampler:
        return self.jax_program(self.workload.jitted(implementation), implementation)

    def _prepared_call(self) -> Any:
        prepare = getattr(self.workload, "prepared", None)
        return prepare and prepare(*self.workload.arguments())

    def prepared(self) -> Sampler:
        return self.jax_program(self._prepared_call(), None)

    def all(self, large: bool) -> Iterator[tuple[str, Sampler]]:
        workload = self.workload
        yield workload.project, self.jitted(None)
        if call := self._prepared_call():
            yield f"{workload.project}, prepared", self.jax_program(call, None)
        for name, platform in workload.implementations.items():
            if platform is None:
                yield f"{workload.project}, {name}", self.jitted(name)
        for baseline in workload.baselines:
            if large or not workload.is_large(baseline):
                yield JAX if baseline == BASELINE else f"{JAX}, {baseline}", self.jitted(baseline)
        yield from self.of_other_libraries()

    def of_other_libraries(self) -> Iterator[tuple[str, Sampler]]:
        workload = self.workload
        for name, call in workload.jax_peers(*self.args):
            yield name, timed(call, check=functools.partial(self._check_peer, name, np.asarray))
        if jax.default_backend() == "cpu":
            for name, call in workload.numpy_peers(*self.host):
                yield name, timed(call, check=functools.partial(self._check_peer, name, np.asarray))
        if tensors := pytorch():
            for name, call in workload.torch_peers(*map(tensors.to_tensor, self.host)):
                check = functools.partial(self._check_peer, name, tensors.to_numpy)
                yield name, timed(tensors.finish, call, check=check)

    def _check_peer(self, name: str, to_numpy: Callable[[Any], np.ndarray], result: Any) -> None:
        outputs = [
            to_numpy(part) for part in (result if isinstance(result, tuple | list) else [result])
        ]
        self.workload.check(outputs, self._expected, name)
