"""Runs an engine in another interpreter. Requests and answers are lines of JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import ggml, measures, onnx_runtime, open_vino

COMMON = "stored", "int8", "int4"
# Each with the weights that it takes.
ENGINES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "llama.cpp": (ggml.LlamaCpp, (*COMMON, "uint4", "mxfp4")),
    "llama.cpp, flash attention": (ggml.LlamaCppWithFlashAttention, (*COMMON, "uint4", "mxfp4")),
    "ik_llama.cpp": (ggml.IkLlamaCpp, (*COMMON, "mxfp4")),  # With Q4_1 it gives nonsense.
    "ONNX Runtime GenAI": (onnx_runtime.OnnxRuntime, COMMON),
    "OpenVINO GenAI": (open_vino.OpenVino, COMMON),
}


def interpreter_with(name: str, pythons: list[str]) -> str | None:
    """Returns the first that has the engine installed."""
    probe = f"import importlib.util as u; exit(not u.find_spec({ENGINES[name][0].package!r}))"
    return next((x for x in pythons if not subprocess.call([x, "-c", probe])), None)


def _without_telemetry(folder: Path) -> dict[str, str]:
    """OpenVINO reads its consent from the home folder, so the engines get one of their own."""
    consent = folder / "home/intel/openvino_telemetry"
    consent.parent.mkdir(parents=True, exist_ok=True)
    consent.write_text("0")
    off = {"CI": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    return os.environ | off | {"HOME": str(folder / "home")}


class Process:
    """`source` has the checkpoint, and `folder` keeps its conversions and the engines' logs."""

    def __init__(self, python: str, name: str, source: Path, folder: Path, weights: str) -> None:
        self._name, self._log = name, folder / f"{name}.log"
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [python, "-m", __name__, name, source, folder, weights],
                cwd=Path(__file__).parents[__name__.count(".")],
                env=_without_telemetry(folder),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._answer()  # It has loaded the model.

    def _answer(self) -> Any:
        if not (line := self._child.stdout and self._child.stdout.readline()):
            last_words = self._log.read_text(errors="replace").splitlines()[-20:]
            raise SystemExit("\n".join([f"{self._name} has failed:", *last_words]))
        return json.loads(line)

    def measure(self, measure: str, tokens: Any) -> Any:
        """`measure` names a function of measures.py."""
        print(json.dumps([measure, tokens]), file=self._child.stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        self._child.communicate()


def _serve(name: str, source: str, folder: str, weights: str) -> None:
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # The engines print.
        engine = ENGINES[name][0](Path(source), Path(folder), weights)
        print("null", file=answers, flush=True)
        for measure, tokens in map(json.loads, sys.stdin):
            print(json.dumps(getattr(measures, measure)(engine, tokens)), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
