"""Generates text with a Llama-style model, through kernellib's kernels.

pip install huggingface_hub safetensors tokenizers
python examples/decode.py "The capital of France is" --weights int4 --temperature 0.7
"""

import argparse
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import kernellib as kl

MODEL, PAGE_SIZE, BLOCK = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 32
# Prompts go in CHUNK tokens at a time, and the cache grows by doubling, so few shapes are compiled.
CHUNK, LEAST_PAGES = 128, 128
WIDEST: Any = {"xla_cpu_prefer_vector_width": 512}  # XLA stops at 256 bits, whatever the CPU has.
FILES = "config.json", "tokenizer.json", "model.safetensors"
WEIGHTS = "stored", "int8", "int4", "uint4", "mxfp4"
# Matrices that take the same input are joined, so that one call multiplies them all.
MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
NORMS = {"qkv": "input_layernorm", "gate_up": "post_attention_layernorm"}  # Of their inputs.


class Stack(NamedTuple):
    """One `[n, k]` matrix for each layer."""

    values: jax.Array
    scales: jax.Array | None = None
    offsets: jax.Array | None = None

    def prepared(self) -> kl.PreparedWeights:
        block = None if self.scales is None else BLOCK
        factors = {"rhs_scales": self.scales, "rhs_offsets": self.offsets}
        return kl.prepare_grouped_matmul(
            self.values, transpose_rhs=True, rhs_block_size=block, **factors
        )

    def rows(self, indices: jax.Array) -> jax.Array:
        # As integers, or the CPU's compiler may widen the whole matrix first.
        bits = self.values.view(f"i{self.values.itemsize}")
        rows = bits[0, indices].view(self.values.dtype).astype(jnp.float32)
        if self.scales is None:
            return rows
        return rows * self.scales[0, :, indices].astype(jnp.float32).repeat(BLOCK, 1)


class Cache(NamedTuple):
    """All the layers share one pair of pools, and each has an equal part of their pages."""

    pools: tuple[jax.Array, jax.Array]
    table: jax.Array  # Each sequence's pages in the first layer.


def candidates(blocks: jax.Array, form: str) -> tuple[jax.Array, ...]:
    """A few scales for each block, and any offsets, that put its extremes near the format's."""
    nudges = np.linspace(-1, 1, 9, dtype=np.float32).reshape(-1, 1, 1, 1)
    if form == "uint4":
        least, most = blocks.min(-1, keepdims=True)[None], blocks.max(-1, keepdims=True)[None]
        scales = (most - least) / (15 + nudges)
        return scales.astype(jnp.float16), ((most + least - 15 * scales) / 2).astype(jnp.float16)
    peaks = jnp.take_along_axis(blocks, jnp.abs(blocks).argmax(-1, keepdims=True), -1)[None]
    if form == "mxfp4":
        exponents = jnp.floor(jnp.log2(jnp.abs(peaks).clip(1e-30))) - 2 + nudges[::4]
        return (jnp.exp2(exponents).astype(jnp.float8_e8m0fnu),)
    return ((peaks / (jnp.iinfo(form).min + nudges)).astype(jnp.float16),)


@functools.partial(jax.jit, static_argnums=1)
def quantise(matrices: jax.Array, form: str, gains: jax.Array) -> Stack:
    """Each block takes the candidate with the least squared error, for inputs of size `gains`."""

    def nearest(x: jax.Array) -> jax.Array:
        if form == "mxfp4":
            return x.clip(-6, 6).astype(jnp.float4_e2m1fn)
        return jnp.round(x).clip(jnp.iinfo(form).min, jnp.iinfo(form).max).astype(form)

    def of_one(own: tuple[jax.Array, jax.Array]) -> Stack:
        matrix, sizes = own[0], own[1].reshape(1, -1, BLOCK)
        blocks = matrix.astype(jnp.float32).reshape(len(matrix), -1, BLOCK)

        def values_and_error(factors: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
            scales, *offsets = (x.astype(jnp.float32) for x in factors)
            centred = blocks - sum(offsets)
            values = nearest(centred / jnp.where(scales == 0, 1, scales))
            errors = jnp.square((centred - values.astype(jnp.float32) * scales) * sizes)
            return values, errors.sum(-1, keepdims=True)

        tried = candidates(blocks, form)
        best = jax.lax.map(lambda x: values_and_error(x)[1], tried).argmin(0, keepdims=True)
        factors = [jnp.take_along_axis(x, best, 0)[0] for x in tried]
        values = values_and_error(factors)[0].reshape(matrix.shape)
        return Stack(values, *(x[..., 0].T for x in factors))

    return jax.lax.map(of_one, (matrices, gains))


class Model:
    """Stored weights meet float32 activations, and quantised ones meet them rounded to int8.

    With `in_bfloat16`, stored weights meet bfloat16, and the queries and the cache are that too.
    """

    def __init__(
        self, name: str = MODEL, weights: str = "stored", in_bfloat16: bool = False
    ) -> None:
        if weights not in WEIGHTS:
            raise ValueError(f"weights must be one of {WEIGHTS}, got {weights!r}")
        self.folder = Path(snapshot_download(name, allow_patterns=list(FILES)))
        self.config = json.loads((self.folder / FILES[0]).read_text())
        tokenizer: Any = Tokenizer.from_file(str(self.folder / FILES[1]))
        # tokenizers 1.0 encodes only when compiled, and transformers still needs an older one.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.layers = self.config["num_hidden_layers"]
        self.heads, self.kv_heads = (
            self.config[f"num_{x}_heads"] for x in ("attention", "key_value")
        )
        self.head_dim = self.config["hidden_size"] // self.heads
        stored = load_file(self.folder / FILES[2])

        def stacked(*names: str) -> np.ndarray:
            layers = (f"model.layers.{layer}" for layer in range(self.layers))
            return np.stack(
                [np.concatenate([stored.pop(f"{x}.{n}.weight") for n in names]) for x in layers]
            )

        gains = {name: jnp.asarray(stacked(norm), jnp.float32) for name, norm in NORMS.items()}

        def stack(matrices: Any, form: str, gains: Any = None) -> Stack:
            if weights == "stored":
                return Stack(jnp.asarray(matrices))
            return quantise(
                matrices, form, jnp.ones(matrices.shape[::2]) if gains is None else gains
            )

        # It also gives the logits, which four bits would harm most.
        embedding = stack(stored.pop("model.embed_tokens.weight")[None], "int8")
        self.weights: dict[str, Any] = {
            name: stack(stacked(*parts), weights, gains.get(name)).prepared()
            for name, parts in MATRICES.items()
        } | {
            "embedding": embedding,
            "logits": embedding.prepared(),
            "gains": gains,
            "last_gain": stored.pop("model.norm.weight").astype(jnp.float32),
        }
        self.is_quantised = weights != "stored"
        self._activations = jnp.bfloat16 if in_bfloat16 and not self.is_quantised else jnp.float32
        self._cached = jnp.bfloat16 if in_bfloat16 else jnp.float16
        self._queries = jnp.bfloat16 if in_bfloat16 else jnp.float32
        self._spare_pools: dict[int, Any] = {}  # By their pages. Fresh ones cost page faults.
        if stored:
            raise ValueError(
                f"{name} has weights that this example cannot use, such as {min(stored)}"
            )

    def _norm(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        mean_square = (x * x).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.config["rms_norm_eps"]) * gain[None]

    def times(self, x: jax.Array, weights: kl.PreparedWeights, sizes: Any) -> jax.Array:
        options: Any = {"quantize_lhs": self.is_quantised, "preferred_element_type": jnp.float32}
        return kl.grouped_matmul(x.astype(self._activations), weights, sizes, **options)

    def forward(
        self, w: Any, cache: Cache, tokens: jax.Array, lengths: jax.Array, counts: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """Each token's last hidden state, and the cache with the tokens in it.

        Sequence b gets `counts[b]` of them, and then has `lengths[b]`. The rest are padding.
        """
        rows, ends = jnp.arange(len(tokens)), jnp.cumsum(counts)
        sequences = (rows[:, None] >= ends[None]).sum(1)
        positions = lengths[sequences] - (ends[sequences] - rows)
        slots = cache.table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        turn = {"theta": self.config["rope_theta"], "scaling": self.config["rope_scaling"]}

        def attend(qkv: jax.Array, pools: Any, first_page: jax.Array) -> Any:
            heads = qkv.reshape(len(qkv), -1, self.head_dim)
            turned = kl.rope(heads, positions, interleaved=False, seq_axis=0, **turn)
            queries, keys, _ = jnp.split(turned, [self.heads, self.heads + self.kv_heads], 1)
            keys, values = (x.astype(pools[0].dtype) for x in (keys, heads[:, -self.kv_heads :]))
            own = jnp.where(rows < ends[-1], slots + first_page * PAGE_SIZE, -1)
            pools = kl.paged_write_slots(pools[0], pools[1], keys, values, own)
            table = cache.table + first_page
            queries = queries.astype(self._queries)
            mixed = kl.paged_attention(
                queries, pools[0], pools[1], table, lengths, query_lengths=counts
            )
            return mixed.reshape(len(qkv), -1), pools

        def layer(carry: Any, own: Any) -> tuple[Any, None]:
            (x, pools), (number, gains) = carry, own
            # The layers are groups, and one gets all the rows. A slice would copy its matrices.
            sizes = jnp.where(jnp.arange(self.layers) == number, ends[-1], 0)
            qkv = self.times(self._norm(x, gains["qkv"]), w["qkv"], sizes)
            mixed, pools = attend(qkv, pools, number * (pools[0].shape[1] // self.layers))
            x += self.times(mixed, w["out"], sizes)
            gate, up = jnp.split(
                self.times(self._norm(x, gains["gate_up"]), w["gate_up"], sizes), 2, 1
            )
            return (x + self.times(jax.nn.silu(gate) * up, w["down"], sizes), pools), None

        start, of_layers = w["embedding"].rows(tokens), (jnp.arange(self.layers), w["gains"])
        (x, pools), _ = jax.lax.scan(layer, (start, cache.pools), of_layers)
        return self._norm(x, w["last_gain"]), Cache(pools, cache.table)

    @functools.partial(jax.jit, static_argnums=(0, 8, 9), donate_argnums=2, compiler_options=WIDEST)
    def _step(
        self,
        w: Any,
        cache: Cache,
        tokens: jax.Array,
        lengths: jax.Array,
        counts: jax.Array,
        wanted: jax.Array,
        seed: jax.Array,
        temperature: float,
        top_k: int,
    ) -> tuple[jax.Array, jax.Array, Cache]:
        """Returns the next token of the first `wanted` sequences, and their lengths with it."""
        hidden, cache = self.forward(w, cache, tokens, lengths, counts)
        logits = self.times(hidden[jnp.cumsum(counts) - 1], w["logits"], wanted)
        if temperature == 0:
            return kl.argmax(logits, -1), lengths + 1, cache

        def draw(logits: jax.Array, length: jax.Array) -> jax.Array:
            best, likeliest = kl.top_k(logits, top_k)
            key = jax.random.fold_in(jax.random.key(seed), length)
            return likeliest[jax.random.categorical(key, best / temperature)]

        return jax.vmap(draw)(logits, lengths), lengths + 1, cache

    def new_cache(self, lengths: Sequence[int]) -> Cache:
        """With room for sequences of these lengths. Attention reads no token that is not theirs."""
        needed = -(-np.array(lengths) // PAGE_SIZE)
        pages = max(LEAST_PAGES, 1 << int(needed.sum() - 1).bit_length())
        shape = self.kv_heads, self.layers * pages, PAGE_SIZE, self.head_dim
        pools = self._spare_pools.pop(shape[1], None)
        table = ((needed.cumsum() - needed)[:, None] + np.arange(pages)[None]) % pages
        return Cache(
            pools or (jnp.zeros(shape, self._cached), jnp.zeros(shape, self._cached)),
            jnp.asarray(table.astype(np.int32)),
        )

    def _prefill(
        self, cache: Cache, prompts: Sequence[Sequence[int]], *sampling: Any
    ) -> tuple[np.ndarray, Cache]:
        """Returns each sequence's first token. The prompts lie end to end, cut into chunks."""
        joined = np.fromiter(itertools.chain(*prompts), np.int32)
        sizes = np.array([len(prompt) for prompt in prompts], np.int32)
        firsts, done, steps = sizes.cumsum(dtype=np.int32) - sizes, np.zeros_like(sizes), []
        for start in range(0, len(joined), CHUNK):
            tokens = np.resize(joined[start : start + CHUNK], CHUNK)
            lengths = (start + CHUNK - firsts).clip(0, sizes)
            is_ending = (lengths == sizes) & (done < sizes)
            wanted = np.array([len(prompts) * is_ending.any()], np.int32)
            chosen, _, cache = self._step(
                self.weights, cache, tokens, lengths, lengths - done, wanted, *sampling
            )
            steps.append((chosen, is_ending))
            done = lengths
        return np.concatenate([np.asarray(chosen)[is_ending] for chosen, is_ending in steps]), cache

    def generate_batch(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        temperature: float = 0,
        top_k: int = 50,
        seed: int = 0,
    ) -> Iterator[list[int]]:
        """For at most `count` steps, a token for each prompt, chosen as `generate` does.

        A sequence that has ended repeats its end-of-text token until all have.
        """
        vocabulary = range(self.config["vocab_size"])
        if not len(prompts) or not all(
            len(x) and all(map(vocabulary.__contains__, x)) for x in prompts
        ):
            raise ValueError("each prompt must be one or more of the vocabulary's tokens")
        if not temperature >= 0 or top_k < 1:
            raise ValueError(
                f"temperature={temperature} must not be negative, nor top_k={top_k} below 1"
            )
        if count < 1:
            return
        sizes, end = np.array([len(x) for x in prompts], np.int32), self.config["eos_token_id"]
        sampling = jnp.asarray(seed), temperature, top_k
        first, cache = self._prefill(self.new_cache(list(sizes + count)), prompts, *sampling)
        whole = np.array([len(sizes)], np.int32)
        chosen, lengths, ones, every = jax.device_put((first, sizes + 1, sizes * 0 + 1, whole))
        has_ended = [False] * len(sizes)
        try:
            for step in range(count):
                latest = chosen
                if step + 1 < count:  # The next step runs while this one's tokens are read.
                    chosen, lengths, cache = self._step(
                        self.weights, cache, chosen, lengths, ones, every, *sampling
                    )
                pairs = zip(latest.tolist(), has_ended, strict=True)
                tokens = [end if is_over else token for token, is_over in pairs]
                has_ended = [token == end for token in tokens]
                yield tokens
                if all(has_ended):
                    return
        finally:
            if not cache.pools[0].is_deleted():  # An interrupted step has taken them.
                self._spare_pools[cache.pools[0].shape[1]] = cache.pools

    def generate(
        self, prompt: list[int], count: int, temperature: float = 0, top_k: int = 50, seed: int = 0
    ) -> Iterator[int]:
        """At most `count` tokens: the likeliest, or with a temperature, drawn from the `top_k`."""
        for (token,) in self.generate_batch([prompt], count, temperature, top_k, seed):
            yield token


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--weights", choices=WEIGHTS, default="stored")
    parser.add_argument("--in-bfloat16", action="store_true", help="for activations and cache")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=50, help="how many tokens to draw from")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model = Model(weights=args.weights, in_bfloat16=args.in_bfloat16)
    prompt = model.tokenizer.encode(args.prompt).ids
    generated = model.generate(prompt, args.tokens, args.temperature, args.top_k, args.seed)
    print(args.prompt + model.tokenizer.decode(list(generated)))
