"""examples/decode.py against transformers, on the real SmolLM2-135M."""

import functools
import importlib

import jax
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


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.05), ("int4", 0.5), ("uint4", 0.5)])
def test_quantised_weights_choose_likely_tokens(weights, most, load, prompt, logits_of):
    model = load(weights)
    assert model.weights["down"].values.dtype == weights
    assert shortfalls(logits_of, prompt, list(model.generate(prompt, 24))).mean() < most


def test_activations_in_bfloat16_choose_likely_tokens(decode, prompt, logits_of):
    tokens = list(decode.Model(in_bfloat16=True).generate(prompt, 24))
    assert shortfalls(logits_of, prompt, tokens).mean() < 0.05


def test_a_batch_gives_each_sequence_the_tokens_that_it_gets_alone(load, prompt, logits_of):
    """The prompts end inside a chunk, at its very end, and two chunks later."""
    model = load("stored")
    prompts = [prompt, (prompt * 40)[len(prompt) : 128], prompt[:1], prompt * 25, prompt[:4]]
    together = np.array(list(model.generate_batch(prompts, 12))).T.tolist()
    for own, tokens in zip(prompts, together, strict=True):
        alone = list(model.generate(own, 12))
        if tokens[: len(alone)] != alone:
            assert shortfalls(logits_of, own, tokens).max() < TIE
        assert set(tokens[len(alone) :]) <= {model.config["eos_token_id"]}


def test_a_new_length_of_prompt_compiles_nothing(load, prompt, caplog):
    model = load("stored")
    first = list(model.generate(prompt, 3))
    with jax.log_compiles():
        for length in (1, 5, 200):
            list(model.generate((prompt * 20)[:length], length % 7 + 2))
        assert "Compiling" not in caplog.text
        list(model.generate_batch([prompt] * 2, 1))
        assert "Compiling" in caplog.text
    assert list(model.generate(prompt, 3)) == first, "the reused cache must leave no trace"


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
