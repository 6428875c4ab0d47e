"""examples/decode.py against transformers, on the real SmolLM2-135M."""

import functools
import importlib

import numpy as np
import pytest

pytestmark = pytest.mark.slow

PROMPT = "The three longest rivers of Europe, in order, are the"
# The cache rounds keys and values to float16, which moves a logit by less than this.
TIE = 0.02


@pytest.fixture(autouse=True)
def jax_settings():
    """Overrides conftest's strict ones: the example multiplies float32 by bfloat16 weights."""


@pytest.fixture(scope="module")
def decode():
    """Installing transformers brings all that the example needs, so a failed import is a fault."""
    pytest.importorskip("transformers")
    return importlib.import_module("examples.decode")


@pytest.fixture(scope="module")
def load(decode):
    return functools.cache(lambda weights: decode.Model(weights=weights))


@pytest.fixture(scope="module")
def prompt(load):
    return load("stored").tokenizer.encode(PROMPT).ids


@pytest.fixture(scope="module")
def logits_of(decode):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(decode.MODEL, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().numpy()


def shortfalls(logits_of, prompt, tokens, rank=1):
    """How far each token's logit is below that of transformers' choice of this rank."""
    logits = logits_of(prompt + tokens)[len(prompt) - 1 : -1]
    return np.sort(logits)[:, -rank] - logits[np.arange(len(tokens)), tokens]


def test_greedy_tokens_are_those_of_transformers(decode, load, prompt, logits_of):
    tokens = list(load("stored").generate(prompt, 40))
    assert len(tokens) > decode.PAGE_SIZE, "the tokens must fill more than one page"
    assert shortfalls(logits_of, prompt, tokens).max() < TIE


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.05), ("int4", 0.5)])
def test_quantised_weights_choose_likely_tokens(weights, most, load, prompt, logits_of):
    model = load(weights)
    assert model.weights["down"].values.dtype == weights
    assert shortfalls(logits_of, prompt, list(model.generate(prompt, 24))).mean() < most


def test_sampling_is_seeded_and_stays_among_the_likeliest(load, prompt, logits_of):
    draw = functools.partial(load("stored").generate, prompt, 16, temperature=2, top_k=3)
    first, again, other = (list(draw(seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert shortfalls(logits_of, prompt, first, rank=3).max() < TIE
    assert shortfalls(logits_of, prompt, first).max() > TIE


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([], {}, "one or more"),
        ([49152], {}, "vocabulary"),
        ([1], {"temperature": -1}, "negative"),
        ([1], {"top_k": 0}, "top_k=0"),
    ],
)
def test_bad_input_is_refused(tokens, options, message, load):
    with pytest.raises(ValueError, match=message):
        next(load("stored").generate(tokens, 1, **options))
