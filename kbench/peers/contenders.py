"""Everything that computes one workload, each checked against the reference before it is timed."""

import functools
import importlib
import importlib.util
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..harness import Sampler, Workload, data, devices, to_completion
from ..harness.workload import BASELINE
from . import numpy_peers

OURS = "kernellib"
PREPARED = "kernellib, prepared"
OUR_XLA = "kernellib, xla"
JAX = "JAX"


def is_peer(name: str) -> bool:
    return not name.startswith(OURS)


def timed(call: Any, *args: Any, check: Callable[[Any], None] | None = None) -> Sampler:
    return to_completion(call, *args, check=check, before_each=devices.cache_evictor())


class Contenders:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.host = data.inputs(workload)
        self._expected = data.expected(workload, self.host)
        self.args = data.on_device(workload, self.host)

    def jax_program(self, function: Callable[..., Any], implementation: str | None) -> Sampler:
        args = data.on_device(self.workload, self.host, self.args)
        check = functools.partial(
            self.workload.check, expected=self._expected, implementation=implementation
        )
        return timed(self.workload.repeatable(function, args), check=check)

    def jitted(self, implementation: str | None) -> Sampler:
        return self.jax_program(self.workload.jitted(implementation), implementation)

    def prepared(self) -> Sampler:
        workload: Any = self.workload
        return self.jax_program(workload.prepared(*workload.arguments()), None)

    def all(self, large: bool) -> Iterator[tuple[str, Sampler]]:
        workload = self.workload
        yield OURS, self.jitted(None)
        if hasattr(workload, "prepared"):
            yield PREPARED, self.prepared()
        yield OUR_XLA, self.jitted("xla")
        for baseline in workload.baselines:
            if large or not workload.is_large(baseline):
                yield JAX if baseline == BASELINE else f"{JAX}, {baseline}", self.jitted(baseline)
        if jax.default_backend() == "cpu":
            for name, call in self._peers(numpy_peers, self.host):
                yield name, timed(call, check=functools.partial(self._check_peer, name, np.asarray))
        yield from self._torch()

    def _peers(self, module: Any, inputs: Sequence[Any]) -> numpy_peers.Peers:
        """A module has a function for each op that it can compute, named as the op is."""
        write = getattr(module, self.workload.op, None)
        return write(self.workload, *inputs) if write else iter(())

    def _torch(self) -> Iterator[tuple[str, Sampler]]:
        if importlib.util.find_spec("torch") is None:
            return
        peers = importlib.import_module(f"{__package__}.torch_peers")
        if not peers.is_usable():
            return

        def finish(call: Callable[[], Any]) -> Any:
            result = call()
            peers.wait()
            return result

        for name, call in self._peers(peers, [peers.to_tensor(x) for x in self.host]):
            check = functools.partial(self._check_peer, name, peers.to_numpy)
            yield name, timed(finish, call, check=check)

    def _check_peer(self, name: str, to_numpy: Callable[[Any], np.ndarray], result: Any) -> None:
        outputs = [to_numpy(x) for x in (result if isinstance(result, tuple | list) else [result])]
        self.workload.check(self._as_result(outputs), self._expected, name)

    def _as_result(self, outputs: list[np.ndarray]) -> Any:
        """A peer gives a sparse result as its data and its indices."""
        if self.workload.op == "fromdense":
            return types.SimpleNamespace(data=outputs[0], indices=outputs[1])
        return outputs
