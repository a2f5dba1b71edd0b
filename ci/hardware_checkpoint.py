"""Writes a small Llama with random weights and a tokenizer, with nothing but Python's own library."""

from __future__ import annotations

import itertools
import json
import math
import random
import string
import struct
from pathlib import Path
from typing import Any

# Hidden size, MLP, heads, KV heads and head size. The larger one's products are large enough to be tuned.
SHAPE = (1024, 2816, 8, 2, 128)
SMALL_SHAPE = (128, 200, 2, 1, 64)
LAYERS = 2
# Queries, keys and logits are this much larger than at initialisation. At the usual scale both attention
# and the output are nearly uniform, and a wrong model scores about as well as a right one.
SHARPNESS = 1.5
END = "<|end|>"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}reply:"


def uniform(seed: str, count: int, low: float, high: float) -> bytes:
    """Values in bfloat16, each one of 256 levels."""
    levels = [struct.pack("<f", low + (high - low) * level / 255) for level in range(256)]
    drawn, values = random.Random(seed).randbytes(count), bytearray(2 * count)
    for half in (0, 1):
        values[half::2] = drawn.translate(bytes(level[2 + half] for level in levels))
    return bytes(values)


def tokenizer() -> dict[str, Any]:
    """Byte-level BPE over ASCII's visible characters and the space, with every pair of letters merged."""
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))
    tokens = [END, "\u0120", *map(chr, range(33, 127)), *map("".join, pairs)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": END, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": pairs},
    }


def write(folder: Path, small: bool) -> int:
    """Gives the size of the vocabulary."""
    hidden, inner, heads, kv_heads, head_size = SMALL_SHAPE if small else SHAPE
    vocabulary = len(tokenizer()["model"]["vocab"])
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [heads * head_size, hidden],
        "self_attn.k_proj": [kv_heads * head_size, hidden],
        "self_attn.v_proj": [kv_heads * head_size, hidden],
        "self_attn.o_proj": [hidden, heads * head_size],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {f"model.layers.{index}.{name}": layer[name] for index in range(LAYERS) for name in layer}
    shapes |= {
        "model.norm": [hidden],
        "model.embed_tokens": [vocabulary, hidden],
        "lm_head": [vocabulary, hidden],
    }

    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, shape in shapes.items():
        is_sharp = name.endswith(("embed_tokens", "lm_head", "q_proj", "k_proj"))
        bound = (SHARPNESS if is_sharp else 1) * math.sqrt(3 / shape[-1])
        low, high = (0.5, 1.5) if len(shape) == 1 else (-bound, bound)
        start = len(data)
        data += uniform(name, math.prod(shape), low, high)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "eos_token_id": 0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    settings = {"eos_token": END, "chat_template": TEMPLATE}
    for name, contents in [("config", config), ("tokenizer", tokenizer()), ("tokenizer_config", settings)]:
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return vocabulary
