"""The workloads of the grouped product's gradients. segmented_matmul.py times them."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kbench.harness import Spec
from kbench.harness.peers import Peers, Target
from kbench.harness.workload import nbytes, normal

from .grouped_matmul import GroupedWorkload


class GroupedGradientWorkload(GroupedWorkload):
    """The cotangent is a fourth argument. The forward product is not timed."""

    op = "grouped_matmul_gradient"
    headline = ""  # The product itself comes first.
    further_swept = 0
    targets: ClassVar = {"qwen3_512": (Target("PyTorch", 1.2),)}

    def validate(self) -> None:
        super().validate()
        if self.quantised:
            raise ValueError("quantised weights have no gradient")

    def arguments(self) -> tuple[Spec, ...]:
        return *super().arguments(), Spec((self.total, self.n), self.dtype)

    def argument_names(self) -> tuple[str, ...]:
        return "lhs", "rhs", "group_sizes", "cotangent"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        return *super().draw(rng), normal(rng, self.arguments()[3])

    def routings(self) -> list[list[int]]:
        return [self.lengths]

    def kernel(self, *args: Any, **options: Any) -> Any:
        (lhs, rhs, sizes, cotangent), forward = args, super().kernel
        return jax.vjp(lambda a, b: forward(a, b, sizes, **options), lhs, rhs)[1](cotangent)

    def prepared(self, *specs: Any) -> None:
        return None

    def _gradients(self, xp: Any, lhs: Any, rhs: Any, cotangent: Any) -> Any:
        of_lhs, of_rhs = [], []
        for group, span in enumerate(self.spans):
            rows, own = lhs[span], cotangent[span]
            of_lhs.append(own @ self.matrix(rhs, group).astype(own.dtype).T)
            of_rhs.append(own.T @ rows if self.transpose_rhs else rows.T @ own)
        return xp.concatenate(of_lhs), xp.stack(of_rhs)

    def baseline(self, *args: Any) -> Any:
        return self._gradients(jnp, args[0], args[1], args[3])

    def reference(self, *inputs: np.ndarray) -> Any:
        lhs, rhs, _, cotangent = inputs
        return self._gradients(np, lhs.astype(np.float64), rhs, cotangent.astype(np.float64))

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        return self.sum_tolerance(max(self.n, *self.lengths))

    def comparable(self, result: Any) -> list[np.ndarray]:
        """Stacks PyTorch's weight gradients, which come as one array for each group."""
        of_lhs, *of_rhs = map(np.asarray, result)
        return [of_lhs, of_rhs[0] if of_rhs[0].ndim == 3 else np.stack(of_rhs)]

    def sharded_axes(self) -> tuple[int | None, ...]:
        return 0, None, None, 0

    def flops(self) -> int:
        return 2 * super().flops()

    def bytes_moved(self) -> int:
        return super().bytes_moved() + sum(map(nbytes, self.arguments()[:2]))

    def numpy_peers(self, *inputs: np.ndarray) -> Peers:
        return iter(())

    def torch_peers(self, *inputs: Any) -> Peers:
        """Each expert is a parameter of its own, so that autograd never stacks their gradients."""
        import torch

        lhs, rhs, _, cotangent = inputs
        leaves = [x.detach().requires_grad_() for x in (lhs, *rhs)]
        matrices = [x.T if self.transpose_rhs else x for x in leaves[1:]]
        outputs = list(map(torch.mm, leaves[0].split(self.lengths), matrices))
        parts = cotangent.split(self.lengths)
        yield "PyTorch", lambda: torch.autograd.grad(outputs, leaves, parts, retain_graph=True)

    @classmethod
    def swept(cls, size: Callable[[int], int], pick: Callable[..., Any]) -> None:
        return None
