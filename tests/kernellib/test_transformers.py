"""kernellib against transformers' own code, where that is installed."""

import importlib

import numpy as np
import pytest

import kernellib as kl
from tests.kernellib.reference import normal

pytestmark = pytest.mark.slow

ORIGINAL = {"original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1 + i / 9 for i in range(16)], "long_factor": [*range(1, 17)]}
SECTIONS = {"rope_type": "default", "mrope_section": [6, 5, 5]}
FAMILIES = {
    "llama": ("LlamaConfig", "LlamaRotaryEmbedding"),
    "phi3": ("Phi3Config", "Phi3RotaryEmbedding"),
    "qwen2_vl": ("Qwen2VLTextConfig", "Qwen2VLRotaryEmbedding"),
    "qwen3_vl": ("Qwen3VLTextConfig", "Qwen3VLTextRotaryEmbedding"),
}


@pytest.fixture
def torch():
    pytest.importorskip("transformers")
    return pytest.importorskip("torch")


@pytest.mark.filterwarnings("error:rope of type")
@pytest.mark.parametrize("seq_len", [50, 400])
@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        ("llama", {"rope_type": "default"}),
        ("llama", {"type": "linear", "factor": 4.0}),
        ("llama", {"rope_type": "dynamic", "factor": 3.0}),
        ("llama", {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}),
        ("llama", {"rope_type": "yarn", "factor": None, "truncate": False, **ORIGINAL}),
        ("llama", {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.0}),
        ("llama", {"type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}),
        ("llama", {"rope_type": "longrope", **FACTORS, **ORIGINAL}),
        ("llama", {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0}),
        ("phi3", {"rope_type": "default", "partial_rotary_factor": 0.75}),
        ("qwen2_vl", {"type": "mrope", "mrope_section": [4, 6, 6]}),
        ("qwen3_vl", SECTIONS | {"mrope_interleaved": True}),
    ],
)
def test_rope_matches_transformers(torch, family, parameters, seq_len):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config_type, embedding_type = (getattr(module, name) for name in FAMILIES[family])
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = config_type(
        **sizes, max_position_embeddings=256, rope_parameters=parameters | {"rope_theta": 5e4}
    )
    x = torch.from_numpy(normal((2, 2, 7, 32)))
    positions = np.random.default_rng(0).integers(seq_len, size=(3, 2, 7))
    positions[..., -1] = seq_len - 1
    positions = positions if "mrope_section" in parameters else positions[0]
    tables = embedding_type(config)(x, torch.from_numpy(positions))
    expected, _ = module.apply_rotary_pos_emb(x, x, *tables)
    scaling = config.rope_parameters | {"max_position_embeddings": config.max_position_embeddings}
    actual = kl.rope(x.numpy(), positions, scaling=scaling, seq_len=seq_len, interleaved=False)
    np.testing.assert_allclose(actual, expected.numpy(), atol=2e-4)


def test_the_example_decodes_the_tokens_that_transformers_does(torch):
    from transformers import AutoModelForCausalLM

    from examples import decode

    ours = decode.Model()
    prompt = ours.tokenizer.encode("The three longest rivers of Europe, in order, are the").ids
    theirs = AutoModelForCausalLM.from_pretrained(decode.MODEL, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    assert expected.shape[1] > decode.PAGE_SIZE, "the tokens must fill more than one page"
    assert prompt + list(ours.generate(prompt, 24)) == expected[0].tolist()
