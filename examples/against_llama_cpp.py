"""Sets decode.py's speed and perplexity beside those of llama.cpp and other engines, on one CPU.

It takes whichever of llama.cpp, ik_llama.cpp, ONNX Runtime GenAI and OpenVINO GenAI are installed,
here or for an interpreter that --python names. docs/performance.md says how to install them.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import decode
import jax
import numpy as np
from engines import gguf_file, measures, processes
from huggingface_hub import snapshot_download

OURS, IN_BFLOAT16 = "kernellib", "kernellib in bfloat16"
SHORT, LONG, BATCH, SCORED = 100, 1500, 8, 4096


class Ours:
    def __init__(self, weights: str, in_bfloat16: bool = False) -> None:
        self.model = decode.Model(weights=weights, in_bfloat16=in_bfloat16)
        self.model.config["eos_token_id"] = None  # All decode the same number of tokens.
        self._forward = jax.jit(self.model.forward)

    def steps(self, prompts: list[list[int]]) -> Iterator[object]:
        return self.model.generate_batch(prompts, 1 + measures.DECODED)

    def logits(self, window: list[int]) -> Any:
        model, count = self.model, np.array([len(window)])
        cache = model.new_cache([len(window)])
        hidden, _ = self._forward(model.weights, cache, np.array(window), count, count)
        return model.times(hidden, model.weights["logits"], count)

    def measure(self, measure: str, tokens: Any) -> Any:
        return getattr(measures, measure)(self, tokens)


def cell(title: str, taken: Mapping[str, np.ndarray]) -> str:
    """`taken` has each engine's rate in each round. The ratio is to the fastest of the others."""
    medians = {name: np.median(rates) for name, rates in taken.items()}
    fastest = max(medians.keys() - {OURS, IN_BFLOAT16}, key=medians.__getitem__)
    ratios = "; in bfloat16, ".join(
        "{1:.2f}x ({0:.2f} to {2:.2f})".format(
            *np.percentile(taken[x] / taken[fastest], (0, 50, 100))
        )
        for x in (OURS, IN_BFLOAT16)
        if x in taken
    )
    every = "; ".join(f"{name} {rate:.0f}" for name, rate in medians.items())
    return f"{title}, beside {fastest}: {ratios}\n    tokens a second: {every}"


def compare_speed(engines: Mapping[str, Any], tokens: list[int], rounds: int) -> Iterator[str]:
    batch = [tokens[i * SHORT : (i + 1) * SHORT] for i in range(BATCH)]
    for prompts in ([tokens[:SHORT]], [tokens[:LONG]], batch):
        every = [[x.measure("rates", prompts) for x in engines.values()] for _ in range(1 + rounds)]
        prefill, decoding = (dict(zip(engines, x, strict=True)) for x in np.array(every[1:]).T)
        size = f"{len(prompts)} x {len(prompts[0])} tokens"
        yield cell(f"prefill of {size}", prefill)
        yield cell(f"decoding after {size}", decoding)


def compare(weights: str, text: str, folder: Path, args: argparse.Namespace) -> Iterator[str]:
    pythons = {
        name: processes.interpreter_with(name, [*args.python, sys.executable])
        for name, (_, taken) in processes.ENGINES.items()
        if weights in taken
    }
    if not any(pythons.values()):
        sys.exit(f"none of these is installed: {'; '.join(pythons)}")
    ours = Ours(weights)
    tokens = ours.model.tokenizer.encode(text).ids
    if len(tokens) < LONG:
        sys.exit(f"{args.text} has {len(tokens)} tokens, and needs {LONG}")
    source = Path(snapshot_download(decode.MODEL, allow_patterns=["*.json", *decode.FILES]))
    if not (path := folder / f"{weights}.gguf").exists():
        gguf_file.write(source, weights, path.with_suffix(".partial-gguf"))
        path.with_suffix(".partial-gguf").rename(path)
    with contextlib.ExitStack() as stack:
        engines: dict[str, Any] = {OURS: ours}
        if weights == "stored":  # The others round to bfloat16 too, on a CPU that multiplies it.
            engines[IN_BFLOAT16] = Ours(weights, in_bfloat16=True)
        for name, python in pythons.items():
            if not python:
                yield f"{name} is not installed"
                continue
            engines[name] = processes.Process(python, name, source, folder, weights)
            stack.callback(engines[name].close)
        if args.rounds:
            yield from compare_speed(engines, tokens, args.rounds)
        if scored := tokens[: args.scored]:
            scores = (f"{x} {engines[x].measure('perplexity', scored):.3f}" for x in engines)
            yield f"perplexity on {len(scored)} tokens: {'; '.join(scores)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=decode.WEIGHTS, default=processes.COMMON)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--rounds", type=int, default=5, help="0 gives the perplexities alone")
    parser.add_argument("--scored", type=int, default=SCORED, help="the tokens of the perplexity")
    parser.add_argument("--python", action="append", default=[], help="another that has engines")
    parser.add_argument("--folder", type=Path, help="keeps the converted models for the next run")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(args.folder or scratch).resolve()).mkdir(parents=True, exist_ok=True)
        for weights in args.weights:
            print(f"{weights} weights")
            for line in compare(weights, text, folder, args):
                print(f"  {line}", flush=True)
