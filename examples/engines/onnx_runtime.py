"""ONNX Runtime GenAI. Its fastest unquantised form on a CPU is float32."""

import importlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .measures import DECODED

_QUANTISED = "accuracy_level=4", "block_size=32", "shared_embeddings=false"


class OnnxRuntime:
    package = "onnxruntime_genai"

    def __init__(self, source: Path, folder: Path, weights: str) -> None:
        if not (own := folder / f"{weights}.onnx").exists():
            partial = own.with_suffix(".partial")
            command = [sys.executable, "-m", f"{self.package}.models.builder", "-e", "cpu"]
            command += ["-i", str(source), "-o", str(partial), "-c", str(partial / "cache")]
            command += ["-p", "fp32" if weights == "stored" else weights]
            command += [
                "--extra_options",
                "prune_lm_head=true",
                *_QUANTISED * (weights != "stored"),
            ]
            subprocess.run(command, check=True)
            partial.rename(own)
        self._api = importlib.import_module(self.package)
        self._model = self._api.Model(str(own))

    def _generator(self, batch: int, length: int) -> Any:
        options = self._api.GeneratorParams(self._model)
        options.set_search_options(
            do_sample=False, batch_size=batch, min_length=length, max_length=length
        )
        return self._api.Generator(self._model, options)

    def steps(self, prompts: list[list[int]]) -> Iterator[object]:
        generator = self._generator(len(prompts), len(prompts[0]) + DECODED + 2)
        generator.append_tokens(np.array(prompts, np.int32))
        for _ in range(1 + DECODED):
            yield generator.generate_next_token()

    def logits(self, window: list[int]) -> Any:
        """The model gives only its last token's."""
        generator, found = self._generator(1, len(window) + 1), []
        for token in window:
            generator.append_tokens(np.array([[token]], np.int32))
            found.append(np.array(generator.get_output("logits")).ravel())
        return np.stack(found)
