"""Writes a Llama-style checkpoint as GGUF, with no tokenizer, in one of llama.cpp's formats."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.flax import load_file

FORMATS = {"stored": "BF16", "int8": "Q8_0", "int4": "Q4_0", "uint4": "Q4_1", "mxfp4": "MXFP4"}


def write(source: Path, weights: str, path: Path) -> None:
    """As llama.cpp's quantiser does for this model, it keeps the embedding in 8 bits."""
    config, writer = (
        json.loads((source / "config.json").read_bytes()),
        gguf.GGUFWriter(path, "llama"),
    )
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, stored in load_file(source / "model.safetensors").items():
        name, x = names.get_name(key, try_suffixes=[".weight"]), np.asarray(stored, np.float32)
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbouring features.
            x = x.reshape(-1, 2, head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        form = "Q8_0" if "embed_tokens" in key and weights != "stored" else FORMATS[weights]
        kind = gguf.GGMLQuantizationType["F32" if x.ndim == 1 else form]
        writer.add_tensor(str(name), gguf.quantize(x, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
