"""The segmented product's gradients as a workload, which a compiler's process can import."""

import jax

from benchmarks.kernels.segmented_matmul import SegmentedWorkload


class SegmentedGradient(SegmentedWorkload):
    def arguments(self):
        cotangent = jax.ShapeDtypeStruct((self.groups, self.m, self.n), self.dtype)
        return *super().arguments(), cotangent

    def kernel(self, lhs, rhs, sizes, cotangent, **options):
        forward = super().kernel
        return jax.vjp(lambda a, b: forward(a, b, sizes, **options), lhs, rhs)[1](cotangent)
