"""Workloads that run in a moment, with each of the ops' options."""

import dataclasses

from benchmarks import workloads
from benchmarks.workloads import TYPES

TINY = {workload.op: workload for workload in workloads.load("overhead")}
ROUTED = {"label": "routed", "k": 32, "n": 8, "experts": 6, "experts_per_token": 2, "tokens": 1}
ROUTED["dtype"] = "bfloat16"
LONG = {"label": "long", "shape": (2, 3, 64), "dtype": "float32", "context": 500, "factor": 8.0}
BLOCKS = ROUTED | {"k": 64, "k_blocks": 2, "scales_dtype": "float16", "quantize_lhs": True}
MXFP4 = {"quantised": "float4_e2m1fn", "scales_dtype": "float8_e8m0fnu"}
WITH_OPTIONS = [
    TYPES["rope"](**LONG, scaling="linear"),
    TYPES["rope"](**LONG, scaling="llama3", original_context=256, interleaved=False),
    TYPES["rope"](**LONG, scaling="yarn", original_context=1024, rotary_dim=48),
    TYPES["rope_gradient"](**LONG, scaling="yarn", original_context=64),
    dataclasses.replace(TINY["matvec"], rows=1, entries=3),
    dataclasses.replace(TINY["rope"], in_place=True),
    dataclasses.replace(TINY["rope"], in_place=True, rotary_dim=4, interleaved=False),
    TYPES["rope_gradient"](label="back", shape=(2, 3, 8), dtype="float32", context=9),
    dataclasses.replace(TINY["paged_write"], dtype="int8", quantised_from="float32", value_dim=4),
    dataclasses.replace(
        TINY["paged_write"], dtype="float8_e4m3fn", quantised_from="bfloat16", tokens=2
    ),
    dataclasses.replace(TINY["grouped_matmul"], transpose_rhs=True, n=3),
    TYPES["grouped_matmul"](**ROUTED, transpose_rhs=True),
    TYPES["grouped_matmul"](**ROUTED, quantised="int8"),
    TYPES["grouped_matmul"](**ROUTED | {"tokens": 5}, quantised="float8_e5m2", k_blocks=2),
    TYPES["grouped_matmul"](**BLOCKS, quantised="int8", transpose_rhs=True),
    TYPES["grouped_matmul"](**BLOCKS | {"tokens": 5}, quantised="int4", transpose_rhs=True),
    TYPES["grouped_matmul"](**BLOCKS, quantised="uint4", offsets=True),
    TYPES["grouped_matmul"](**ROUTED | {"k": 96}, quantised="uint8", offsets=True, k_blocks=2),
    TYPES["grouped_matmul"](**BLOCKS | MXFP4, transpose_rhs=True),
    TYPES["grouped_matmul_gradient"](**ROUTED | {"tokens": 3}, transpose_rhs=True),
]
