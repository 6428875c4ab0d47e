"""llama.cpp and ik_llama.cpp, through their common C API. Their wrappers sample in Python."""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .measures import DECODED, MOST_SEQUENCES, MOST_TOKENS


class _Ggml:
    def __init__(self, api: Any, path: Path, of_the_model: Any, of_the_context: Any) -> None:
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), of_the_model)
        of_the_context.n_ctx = of_the_context.n_batch = MOST_TOKENS
        of_the_context.n_seq_max = MOST_SEQUENCES
        of_the_context.n_threads = of_the_context.n_threads_batch = len(os.sched_getaffinity(0))
        self.context = model and api.llama_init_from_model(model, of_the_context)
        if not self.context:
            raise RuntimeError(f"it cannot load {path}")
        self.api, self._batch = api, api.llama_batch_init(MOST_TOKENS, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def forget(self) -> None:
        raise NotImplementedError

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> list[np.ndarray]:
        """A row is a token, its sequence, its position, and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.seq_id[i][0], batch.pos[i], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if self.api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        found = (self.api.llama_get_logits_ith(self.context, i) for i, x in enumerate(rows) if x[3])
        return [np.ctypeslib.as_array(logits, (self._vocabulary,)) for logits in found]

    def steps(self, prompts: list[list[int]]) -> Iterator[object]:
        self.forget()
        rows = [
            (token, b, position, position == len(prompt) - 1)
            for b, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        for step in range(1 + DECODED):
            chosen = [int(logits.argmax()) for logits in self._decode(rows)]
            yield chosen
            rows = [(token, b, len(prompts[b]) + step, True) for b, token in enumerate(chosen)]

    def logits(self, window: list[int]) -> Any:
        self.forget()
        return np.stack(self._decode([(token, 0, i, True) for i, token in enumerate(window)]))


class LlamaCpp(_Ggml):
    package, has_flash_attention = "llama_cpp", False

    def __init__(self, source: Path, folder: Path, weights: str) -> None:
        api = importlib.import_module(self.package)
        options = api.llama_context_default_params()
        options.flash_attn_type, options.kv_unified = int(self.has_flash_attention), True
        super().__init__(api, folder / f"{weights}.gguf", api.llama_model_default_params(), options)

    def forget(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)


class LlamaCppWithFlashAttention(LlamaCpp):
    has_flash_attention = True


class IkLlamaCpp(_Ggml):
    package = "ik_llama_cpp"

    def __init__(self, source: Path, folder: Path, weights: str) -> None:
        api = importlib.import_module(f"{self.package}._ctypes_api")
        model, context = api.llama_model_default_params(), api.llama_context_default_params()
        model.repack_tensors = model.merge_qkv = True
        model.flash_attn = context.flash_attn = False  # It aborts on this model.
        super().__init__(api, folder / f"{weights}.gguf", model, context)

    def forget(self) -> None:
        self.api.llama_kv_cache_clear(self.context)
