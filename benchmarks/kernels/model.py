"""A whole transformer with seeded weights: prefill, or one step of decoding."""

import abc
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from kbench.harness import KernelBenchmark, Size, Spec, newer_options
from kbench.harness.workload import Count, nbytes, normal, rounding

from ..harness import Workload, kl
from ..harness.workload import CPU_ONLY

PAGE_SIZE, BLOCK, THETA, CACHE = 16, 32, 1e5, "float16"


class ModelWorkload(Workload):
    """Llama's layers, whose MLP may be a mixture of experts. Activations are float32.

    Arguments: both pools, the new tokens' embeddings, their offset, and then each stack of weights
    with any scales. Results: the pools, and each sequence's last logits.
    """

    op = "transformer"
    implementations = CPU_ONLY
    donated = 2

    layers: Size
    hidden: Size
    heads: Size
    kv_heads: Size
    width: Size  # Of the MLP, or of one expert.
    vocabulary: Size
    tokens: Size = 1
    context: Count = 0  # The tokens that are already cached.
    batch: Size = 1  # Sequences that each decode a token. Each is shorter than the one before.
    experts: Size = 1
    experts_per_token: Size = 1
    weights: Literal["bfloat16", "int8", "int4"] = "bfloat16"

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def pages(self) -> int:
        """Of one sequence in one layer."""
        return -(-(self.context + self.tokens) // PAGE_SIZE)

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    @property
    def places(self) -> np.ndarray:
        """Each row's position, less `context`."""
        shorter = np.arange(self.batch) * self.context // (2 * self.batch)
        return (np.arange(self.tokens) - shorter).astype(np.int32)

    @property
    def is_quantised(self) -> bool:
        return self.weights != "bfloat16"

    def validate(self) -> None:
        if self.hidden % (2 * self.heads) or self.heads % self.kv_heads:
            raise ValueError("heads must be a multiple of kv_heads, and cut hidden into pairs")
        if self.batch > 1 and self.tokens > 1:
            raise ValueError("a batch decodes, so tokens must be 1")
        if self.experts_per_token >= max(self.experts, 2):
            raise ValueError(f"experts_per_token must be 1, or below experts={self.experts}")
        if self.is_quantised and (self.hidden % BLOCK or self.width % BLOCK):
            raise ValueError(f"{self.weights} weights need hidden and width in blocks of {BLOCK}")

    def stacks(self) -> dict[str, tuple[int, int, int]]:
        """The shapes `[matrices, n, k]`."""
        mlps, hidden = self.layers * self.experts, self.hidden
        return {
            "qkv": (self.layers, hidden + 2 * self.kv_heads * self.head_dim, hidden),
            "out": (self.layers, hidden, hidden),
            **({"router": (self.layers, self.experts, hidden)} if self.experts > 1 else {}),
            "gate_up": (mlps, 2 * self.width, hidden),
            "down": (mlps, hidden, self.width),
            "logits": (1, self.vocabulary, hidden),
        }

    def _specs_of(self, matrices: int, n: int, k: int) -> tuple[Spec, ...]:
        values = Spec((matrices, n, k), self.weights)
        return (
            (values, Spec((matrices, k // BLOCK, n), "float16")) if self.is_quantised else (values,)
        )

    def arguments(self) -> tuple[Spec, ...]:
        pages = self.layers * self.batch * self.pages
        pool = Spec((self.kv_heads, pages, PAGE_SIZE, self.head_dim), CACHE)
        weights = (spec for shape in self.stacks().values() for spec in self._specs_of(*shape))
        return pool, pool, Spec((self.rows, self.hidden), "float32"), Spec((), "int32"), *weights

    def argument_names(self) -> tuple[str, ...]:
        kinds = ("", " scales") if self.is_quantised else ("",)
        weights = (f"{name}{kind}" for name in self.stacks() for kind in kinds)
        return "key_pages", "value_pages", "x", "context", *weights

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Each matrix keeps its input's size."""
        drawn = [*(normal(rng, x) for x in self.arguments()[:3]), np.array(self.context, np.int32)]
        for shape in self.stacks().values():
            spec, *scales = self._specs_of(*shape)
            values = normal(rng, spec)
            scale = 1 / (values[0].astype(np.float32).std() * math.sqrt(shape[2]))
            drawn.append(values if scales else (values * scale).astype(spec.dtype))
            drawn += [(rng.uniform(0.5, 1.5, x.shape) * scale).astype(x.dtype) for x in scales]
        return tuple(drawn)

    def kernel(self, *args: Any, **options: Any) -> Any:
        return _ByKernels(self, args, options).run()

    def baseline(self, *args: Any) -> Any:
        return _ByArrays(self, args, jnp, np.float32).run()

    def reference(self, *inputs: np.ndarray) -> Any:
        return _ByArrays(self, inputs, np, np.float64).run()

    def tolerance(self, implementation: str | None) -> tuple[float, float]:
        """Results are of unit size. Each layer adds the noise of its roundings."""
        is_rounded = self.is_quantised and implementation in (None, *self.platforms())
        noise = 0.06 if is_rounded else 4 * rounding(CACHE)
        return noise * math.sqrt(self.layers), rounding(CACHE)

    def _uses(self, name: str) -> tuple[int, int]:
        """In all layers: the rows that a stack multiplies, and the most matrices that they use."""
        if name == "logits":
            return self.batch, 1
        is_routed = name in ("gate_up", "down")
        rows = self.rows * (self.experts_per_token if is_routed else 1)
        return self.layers * rows, self.layers * min(rows, self.experts if is_routed else 1)

    def flops(self) -> int:
        products = sum(self._uses(name)[0] * n * k for name, (_, n, k) in self.stacks().items())
        seen = int((self.context + self.places + 1).sum())
        return 2 * products + 4 * self.layers * self.hidden * seen

    def bytes_moved(self) -> int:
        used = (self._specs_of(self._uses(name)[1], *x[1:]) for name, x in self.stacks().items())
        return sum(nbytes(spec) for specs in (self.arguments()[:3], *used) for spec in specs)

    @property
    def arithmetic(self) -> str:
        return "float32"


class _Pass(abc.ABC):
    """The model, over the steps that a subclass computes."""

    xp: Any = jnp

    def __init__(self, model: ModelWorkload, args: Any) -> None:
        self.model, self.pools, (self.x, self.offset, *weights) = model, args[:2], args[2:]
        each = 1 + model.is_quantised
        self.stacks = {x: weights[each * i : each * (i + 1)] for i, x in enumerate(model.stacks())}
        self.positions = self.offset + model.places

    @abc.abstractmethod
    def dense(self, x: Any, stack: str, index: int) -> Any: ...

    @abc.abstractmethod
    def rope(self, x: Any) -> Any:
        """Of `[heads, tokens, head_dim]`."""

    @abc.abstractmethod
    def attend(self, queries: Any, keys: Any, values: Any, layer: int) -> Any:
        """Writes to the pools first."""

    @abc.abstractmethod
    def mix(self, x: Any, scores: Any, layer: int) -> Any:
        """A gate is the expert's lead over the best unchosen one, so ties change nothing."""

    def norm(self, x: Any) -> Any:
        return x / self.xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def swiglu(self, both: Any) -> Any:
        gate, up = self.xp.split(both, 2, -1)
        return gate / (1 + self.xp.exp(-gate)) * up

    def mlp(self, x: Any, index: int) -> Any:
        return self.dense(self.swiglu(self.dense(x, "gate_up", index)), "down", index)

    def run(self) -> Any:
        model, x = self.model, self.x
        for layer in range(model.layers):
            qkv = self.dense(self.norm(x), "qkv", layer).reshape(len(x), -1, model.head_dim)
            turning, values = self.xp.split(qkv.swapaxes(0, 1), [model.heads + model.kv_heads])
            queries, keys = self.xp.split(self.rope(turning), [model.heads])
            mixed = self.attend(queries, keys.astype(CACHE), values.astype(CACHE), layer)
            normed = self.norm(
                x := x + self.dense(mixed.swapaxes(0, 1).reshape(x.shape), "out", layer)
            )
            if model.experts == 1:
                x = x + self.mlp(normed, layer)
            else:
                scores = self.dense(normed, "router", layer) / model.experts_per_token
                x = x + self.mix(normed, scores, layer)
        return *self.pools, self.dense(self.norm(x[-model.batch :]), "logits", 0)


class _ByKernels(_Pass):
    def __init__(self, model: ModelWorkload, args: Any, options: dict[str, Any]) -> None:
        super().__init__(model, args)
        self.options = options

    def grouped(self, x: Any, stack: str, first: int, sizes: Any) -> Any:
        values, *scales = self.stacks[stack]
        every = jnp.pad(sizes, (first, len(values) - first - len(sizes)))
        quantised = (
            {"rhs_scales": scales[0], "rhs_block_size": BLOCK, "quantize_lhs": True}
            if scales
            else {}
        )
        newer = newer_options(kl.grouped_matmul, transpose_rhs=True, **quantised)
        return kl.grouped_matmul(x, values, every, precision="highest", **newer, **self.options)

    def dense(self, x: Any, stack: str, index: int) -> Any:
        return self.grouped(x, stack, index, np.array([len(x)], np.int32))

    def rope(self, x: Any) -> Any:
        return kl.rope(x, self.positions, theta=THETA, interleaved=False, **self.options)

    def attend(self, queries: Any, keys: Any, values: Any, layer: int) -> Any:
        if self.model.batch > 1:
            queries, keys, values = (x.swapaxes(0, 1) for x in (queries, keys, values))
            return self.attend_in_a_batch(queries, keys, values, layer)
        table = layer * self.model.pages + np.arange(self.model.pages, dtype=np.int32)
        self.pools = kl.paged_write(
            *self.pools, keys[None], values[None], table, self.offset, **self.options
        )
        length = self.offset + self.model.tokens
        return kl.paged_attention(queries[None], *self.pools, table, length, **self.options)[0]

    def attend_in_a_batch(self, queries: Any, keys: Any, values: Any, layer: int) -> Any:
        batch, pages = self.model.batch, self.model.pages
        table = np.arange(batch * pages, dtype=np.int32).reshape(batch, -1) + layer * batch * pages
        slots = table[:, 0] * PAGE_SIZE + self.positions
        newer = newer_options(kl.paged_attention, query_lengths=np.ones(batch, np.int32))
        self.pools = kl.paged_write_slots(*self.pools, keys, values, slots, **self.options)
        lengths = self.positions + 1
        mixed = kl.paged_attention(queries, *self.pools, table, lengths, **newer, **self.options)
        return mixed.swapaxes(0, 1)

    def mix(self, x: Any, scores: Any, layer: int) -> Any:
        used, experts = self.model.experts_per_token, self.model.experts
        best, chosen = kl.top_k(scores, used + 1, **self.options)
        gates, chosen = best[:, :used] - best[:, used:], chosen[:, :used].ravel()
        order, groups = jnp.argsort(chosen), (layer * experts, jnp.bincount(chosen, length=experts))
        inner = self.swiglu(self.grouped(x[order // used], "gate_up", *groups))
        outputs = self.grouped(inner, "down", *groups)[jnp.argsort(order)]
        return (outputs.reshape(len(x), used, -1) * gates[..., None]).sum(1)


class _ByArrays(_Pass):
    """In plain JAX or in NumPy. A layer's pages follow each other, so they need no gather."""

    def __init__(self, model: ModelWorkload, args: Any, xp: Any, wide: Any) -> None:
        super().__init__(model, args)
        self.xp, self.wide, self.x = xp, wide, self.x.astype(wide)
        self.exactly = {"precision": "highest"} if xp is jnp else {"optimize": True}
        self.pools = [x.copy() if xp is np else x for x in self.pools]

    def matrices(self, stack: str, index: Any) -> Any:
        values, *scales = (x[index].astype(self.wide) for x in self.stacks[stack])
        return values * scales[0].swapaxes(-1, -2).repeat(BLOCK, -1) if scales else values

    def dense(self, x: Any, stack: str, index: int) -> Any:
        return self.xp.einsum("mk,nk->mn", x, self.matrices(stack, index), **self.exactly)

    def rope(self, x: Any) -> Any:
        (a, b), half = self.xp.split(x, 2, -1), x.shape[-1] // 2
        frequencies = (THETA ** -(np.arange(half) / half)).astype(self.wide)
        angles = self.positions.astype(self.wide)[None, :, None] * frequencies[None, None]
        cos, sin = self.xp.cos(angles), self.xp.sin(angles)
        return self.xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def attend(self, queries: Any, keys: Any, values: Any, layer: int) -> Any:
        batch, pages = self.model.batch, self.model.pages
        if batch == 1:
            return self.attend_alone(queries, keys, values, self.positions, layer * pages)
        mixed = []
        for i in range(batch):
            query, key, value = (x[:, i : i + 1] for x in (queries, keys, values))
            first = (layer * batch + i) * pages
            mixed.append(self.attend_alone(query, key, value, self.positions[i : i + 1], first))
        return self.xp.concatenate(mixed, 1)

    def attend_alone(self, queries: Any, keys: Any, values: Any, positions: Any, first: int) -> Any:
        """For one sequence, whose pages begin at `first`."""
        model, xp, cache = self.model, self.xp, []
        page, slot = divmod(positions, PAGE_SIZE)
        for i, new in enumerate((keys, values)):
            if xp is np:
                self.pools[i][:, first + page, slot] = new
            else:
                self.pools[i] = self.pools[i].at[:, first + page, slot].set(new)
            own = self.pools[i][:, first : first + model.pages]
            cache.append(own.reshape(model.kv_heads, -1, model.head_dim).astype(self.wide))
        rows = queries.reshape(model.kv_heads, -1, *queries.shape[1:]) * model.head_dim**-0.5
        logits = xp.einsum("hgqd,htd->hgqt", rows, cache[0], **self.exactly)
        is_seen = np.arange(logits.shape[-1], dtype=np.int32)[None] <= positions[:, None]
        logits = xp.where(is_seen[None, None], logits, -np.inf)
        weights = xp.exp(logits - logits.max(-1, keepdims=True))
        mixed = xp.einsum("hgqt,htd->hgqd", weights, cache[1], **self.exactly)
        return (mixed / weights.sum(-1, keepdims=True)).reshape(queries.shape)

    def mix(self, x: Any, scores: Any, layer: int) -> Any:
        """One token takes its own experts. Several go through them all."""
        used, experts = self.model.experts_per_token, self.model.experts
        gates = self.xp.maximum(scores - self.xp.sort(scores)[:, -used - 1, None], 0)
        taken = self.xp.argsort(scores[0])[-used:] if len(x) == 1 else range(experts)
        return sum(self.mlp(x, layer * experts + i) * gates[:, i, None] for i in taken)


class Model(KernelBenchmark):
    """Decoding and prefill of a Llama-shaped and a mixture-of-experts model, against plain JAX."""

    workload_type = ModelWorkload
