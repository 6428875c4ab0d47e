"""OpenVINO GenAI, with continuous batching and no prefix caching, which is its faster mode."""

import importlib
import itertools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .measures import DECODED, MOST_TOKENS

_FORMATS = {
    "stored": ["fp16"],
    "int8": ["int8"],
    "int4": ["int4", "--sym", "--group-size", "32", "--ratio", "1"],
}


class OpenVino:
    package = "openvino_genai"

    def __init__(self, source: Path, folder: Path, weights: str) -> None:
        self._folder = folder / f"{weights}.openvino"
        if not self._folder.exists():
            partial = self._folder.with_suffix(".partial-openvino")
            command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino"]
            command += ["--model", str(source), "--task", "text-generation-with-past", str(partial)]
            subprocess.run([*command, "--weight-format", *_FORMATS[weights]], check=True)
            partial.rename(self._folder)
        self._runtime, genai = map(importlib.import_module, ("openvino", self.package))
        scheduling = genai.SchedulerConfig()
        scheduling.enable_prefix_caching, scheduling.max_num_batched_tokens = False, MOST_TOKENS
        scheduling.cache_size = 1  # In GB. Otherwise it would grow during a timing.
        self._pipeline = genai.ContinuousBatchingPipeline(self._folder, scheduling, "CPU")
        self._greedy = genai.GenerationConfig(max_new_tokens=1 + DECODED, ignore_eos=True)
        self._numbers, self._whole = itertools.count(), None

    def steps(self, prompts: list[list[int]]) -> Iterator[object]:
        tensors = (self._runtime.Tensor(np.array([x], np.int64)) for x in prompts)
        # A request is dropped when its handle is.
        handles = [
            self._pipeline.add_request(next(self._numbers), x, self._greedy) for x in tensors
        ]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            yield handles

    def logits(self, window: list[int]) -> Any:
        """The pipeline gives none, so this runs its model directly."""
        path = self._folder / "openvino_model.xml"
        self._whole = whole = self._whole or self._runtime.compile_model(path, "CPU")
        tokens = np.array([window], np.int64)
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        inputs |= {"position_ids": np.arange(len(window))[None], "beam_idx": np.zeros(1, np.int32)}
        return whole.create_infer_request().infer(inputs)["logits"][0]
