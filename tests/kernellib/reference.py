"""float64 NumPy versions of the ops, written from their definitions, and shared test helpers."""

import hypothesis
import jax.numpy as jnp
import numpy as np

FLOATS = [np.dtype(t) for t in (jnp.float32, jnp.bfloat16, jnp.float16)]
QUANTISED = [np.dtype(t) for t in (np.int8, jnp.float8_e4m3fn, jnp.float8_e5m2)]


def served(implementation, dtypes):
    """Mosaic TPU takes no float16 operand."""
    return [t for t in dtypes if (implementation, t) != ("mosaic_tpu", np.float16)]


def examples(count):
    """Seeded, so that every run draws the same cases."""
    return hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected, absolute):
    """Allows `absolute` for the arithmetic, and one rounding to the result's dtype."""
    assert actual.shape == expected.shape
    rounding = float(jnp.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(wide(actual), expected, rtol=rounding, atol=absolute)


def rope(
    x,
    positions=None,
    *,
    theta=10000.0,
    interleaved=True,
    seq_axis=-2,
    feature_axis=-1,
    rotary_dim=None,
    frequencies=None,
):
    out = np.moveaxis(wide(x), (seq_axis, feature_axis), (-2, -1)).copy()
    seq, features = out.shape[-2:]
    half = (features if rotary_dim is None else rotary_dim) // 2
    positions = np.arange(seq) if positions is None else wide(positions)
    if positions.ndim == 2:
        positions = positions.reshape(-1, *[1] * (out.ndim - 3), seq)
    for i in range(half):
        frequency = theta ** (-i / half) if frequencies is None else frequencies[i]
        first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + half)
        turned = (out[..., first] + 1j * out[..., second]) * np.exp(1j * positions * frequency)
        out[..., first], out[..., second] = turned.real, turned.imag
    return np.moveaxis(out, (-2, -1), (seq_axis, feature_axis))


def slices(sizes):
    ends = np.cumsum(sizes, dtype=int)
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def segmented_matmul(lhs, rhs, sizes):
    out = np.zeros((len(sizes), len(lhs), rhs.shape[1]))
    for segment, cut in enumerate(slices(sizes)):
        out[segment] = wide(lhs)[:, cut] @ wide(rhs)[cut]
    return out


def grouped_matmul(lhs, rhs, sizes):
    out = np.zeros((len(lhs), rhs.shape[2]))
    for group, cut in enumerate(slices(sizes)):
        out[cut] = wide(lhs)[cut] @ wide(rhs)[group]
    return out


def dequantised(rhs, scales, block_size):
    return wide(rhs) * np.repeat(wide(scales), block_size, axis=1)[:, : rhs.shape[1]]


def among_zeros(rhs, offset, groups):
    """All the groups' weights, of which `rhs` holds those from `offset` on."""
    every = np.zeros((groups, *rhs.shape[1:]))
    for held, matrix in enumerate(wide(rhs)):
        if 0 <= offset + held < groups:
            every[offset + held] = matrix
    return every


def mrope(x, positions, streams, interleaved=True, **options):
    """Each pair as the plain rope of its own stream's positions turns it."""
    turned = np.stack([rope(x, own, interleaved=interleaved, **options) for own in positions])
    axis = options.get("feature_axis", -1)
    own = np.repeat(streams, 2) if interleaved else np.tile(streams, 2)
    own = np.pad(own, (0, x.shape[axis] - len(own)))
    by_feature = np.moveaxis(turned, axis % x.ndim + 1, 1)
    return np.moveaxis(by_feature[own, np.arange(len(own))], 0, axis)


def quantise(tokens, scale, dtype):
    """Heads are axis 1. The division is float32's, and its rounding NumPy's."""
    scale = np.float32(scale).reshape(-1, *[1] * (tokens.ndim - 2))
    with np.errstate(all="ignore"):
        x = np.asarray(tokens).astype(np.float32) / scale
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return np.clip(np.rint(np.nan_to_num(x)), limits.min, limits.max).astype(dtype)
    most = np.float32(jnp.finfo(dtype).max)
    return np.clip(x, -most, most).astype(dtype)


def write_slots(pool, tokens, slots, layout="heads_first"):
    pool = np.array(pool)
    by_page = pool if layout == "pages_first" else np.moveaxis(pool, 0, 2)
    for token, slot in zip(np.asarray(tokens), slots, strict=True):
        if 0 <= slot < by_page.shape[0] * by_page.shape[1]:
            by_page[divmod(int(slot), by_page.shape[1])] = token
    return pool


def paged_write(pool, tokens, table, offsets, lengths=None, layout="heads_first"):
    batch, _, seq, _ = tokens.shape
    page_size = pool.shape[1 if layout == "pages_first" else 2]
    for b in range(batch):
        positions = np.broadcast_to(offsets, batch)[b] + np.arange(
            seq if lengths is None else lengths[b]
        )
        pages = np.atleast_2d(table)[b, positions // page_size]
        slots = np.where(pages < 0, -1, pages * page_size + positions % page_size)
        pool = write_slots(pool, np.swapaxes(tokens[b], 0, 1)[: len(slots)], slots, layout)
    return pool


def paged_attention(queries, keys, values, table, lengths, layout="heads_first", **options):
    """One query at a time, from the definition."""
    queries, keys, values = map(wide, (queries, keys, values))
    if layout == "pages_first":
        keys, values = (np.moveaxis(x, 2, 0) for x in (keys, values))
    keys, values = (
        x * wide(options.get(name, 1)).reshape(-1, 1, 1, 1)
        for name, x in (("key_scale", keys), ("value_scale", values))
    )
    (batch, heads, q_len, head_dim), (kv_heads, _, page_size, _) = queries.shape, keys.shape
    table, lengths = np.atleast_2d(table), np.broadcast_to(lengths, batch)
    out = np.zeros((batch, heads, q_len, values.shape[-1]))
    for b, t in np.ndindex(batch, q_len):
        own, positions = int(lengths[b]) - q_len + t, np.arange(table.shape[1] * page_size)
        pages = table[b, positions // page_size]
        seen = (positions <= own) & (positions > own - options.get("window", np.inf))
        seen &= pages >= 0
        for h in range(heads if seen.any() else 0):
            at = h // (heads // kv_heads), pages[seen], positions[seen] % page_size
            logits = keys[at] @ queries[b, h, t] * options.get("scale", head_dim**-0.5)
            if cap := options.get("soft_cap"):
                logits = cap * np.tanh(logits / cap)
            logits = np.append(logits, wide(options["sinks"])[h] if "sinks" in options else -np.inf)
            weights = np.exp(logits - logits.max())
            out[b, h, t] = weights[:-1] @ values[at] / weights.sum()
    return out


def ragged_attention(queries, keys, values, table, lengths, query_lengths, **options):
    """One sequence at a time."""
    table = np.atleast_2d(table)
    lengths, query_lengths = (np.broadcast_to(x, len(table)) for x in (lengths, query_lengths))
    out, start = np.zeros((*queries.shape[:2], values.shape[-1])), 0
    for pages, length, q_len in zip(table, lengths, query_lengths, strict=True):
        own = queries[start : start + q_len].swapaxes(0, 1)[None]
        attended = paged_attention(own, keys, values, pages, length, **options)
        out[start : start + q_len] = attended[0].swapaxes(0, 1)
        start += q_len
    return out
