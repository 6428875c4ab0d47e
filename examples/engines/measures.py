"""How every engine is timed and scored. It needs only NumPy."""

import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

DECODED, WINDOW = 32, 512
MOST_TOKENS, MOST_SEQUENCES = 2048, 8  # In an engine's cache.


class Engine(Protocol):
    def steps(self, prompts: list[list[int]]) -> Iterator[object]:
        """Decodes greedily. It yields each time that every sequence has one more token."""

    def logits(self, window: list[int]) -> Any:
        """Returns `[tokens, vocabulary]`."""


def rates(engine: Engine, prompts: list[list[int]]) -> tuple[float, float]:
    """Tokens a second, in prefill and in decoding."""
    time.sleep(0.2)  # Another engine's threads may still be spinning.
    clock = [time.perf_counter()]
    clock += [time.perf_counter() for _ in engine.steps(prompts)]
    if len(clock) != DECODED + 2:
        raise RuntimeError(f"it took {len(clock) - 1} steps, and not {DECODED + 1}")
    prefill, decoding = clock[1] - clock[0], clock[-1] - clock[1]
    return sum(map(len, prompts)) / prefill, len(prompts) * DECODED / decoding


def perplexity(engine: Engine, tokens: list[int]) -> float:
    """Over windows that do not overlap. Each token but a window's first is predicted."""
    losses: list[float] = []
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW]
        logits = np.asarray(engine.logits(window), np.float32)[:-1]
        logits = logits - logits.max(1, keepdims=True)
        losses.extend(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), window[1:]])
    return float(np.exp(np.mean(losses, dtype=np.float64)))
