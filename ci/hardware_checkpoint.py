"""Writes small models with random weights and a tokenizer, with nothing but Python's own library."""

from __future__ import annotations

import itertools
import json
import math
import random
import string
import struct
from pathlib import Path
from typing import Any

Shapes = dict[str, list[int]]

# Hidden size, MLP, heads, KV heads and head size. The larger one's products are large enough to be tuned.
SHAPE = (1024, 2816, 8, 2, 128)
SMALL_SHAPE = (128, 200, 2, 1, 64)
LAYERS = 2
# All, those that a token takes, and their width.
EXPERTS = (16, 8, 256)
SMALL_EXPERTS = (6, 4, 24)
DELTA_HEAD = 128
# Rounding may swap a token's last expert for the next. This leaves that one too little weight to matter.
ROUTER_SHARPNESS = 4.0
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


def mlp(name: str, hidden: int, inner: int) -> Shapes:
    return {
        f"{name}.gate_proj.weight": [inner, hidden],
        f"{name}.up_proj.weight": [inner, hidden],
        f"{name}.down_proj.weight": [hidden, inner],
    }


def llama(small: bool) -> tuple[list[Shapes], dict[str, Any]]:
    """Each layer's tensors but its two norms, and the config."""
    hidden, inner, heads, kv_heads, head_size = SMALL_SHAPE if small else SHAPE
    attention = {
        "self_attn.q_proj.weight": [heads * head_size, hidden],
        "self_attn.k_proj.weight": [kv_heads * head_size, hidden],
        "self_attn.v_proj.weight": [kv_heads * head_size, hidden],
        "self_attn.o_proj.weight": [hidden, heads * head_size],
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "rope_theta": 10000.0,
    }
    return [attention | mlp("mlp", hidden, inner)] * LAYERS, config


def qwen3_5_moe(small: bool) -> tuple[list[Shapes], dict[str, Any]]:
    """The same for a recurrent layer and one of gated attention, both with experts."""
    hidden, _, heads, kv_heads, head_size = SMALL_SHAPE if small else SHAPE
    experts, chosen, inner = SMALL_EXPERTS if small else EXPERTS
    channels = (2 * kv_heads + heads) * DELTA_HEAD
    layers, config = llama(small)
    recurrent = {
        "linear_attn.in_proj_qkv.weight": [channels, hidden],
        "linear_attn.in_proj_z.weight": [heads * DELTA_HEAD, hidden],
        "linear_attn.in_proj_b.weight": [heads, hidden],
        "linear_attn.in_proj_a.weight": [heads, hidden],
        "linear_attn.conv1d.weight": [channels, 1, 4],
        "linear_attn.A_log": [heads],
        "linear_attn.dt_bias": [heads],
        "linear_attn.norm.weight": [DELTA_HEAD],
        "linear_attn.out_proj.weight": [hidden, heads * DELTA_HEAD],
    }
    attention = {name: shape for name, shape in layers[0].items() if name.startswith("self_attn")} | {
        "self_attn.q_proj.weight": [2 * heads * head_size, hidden],
        "self_attn.q_norm.weight": [head_size],
        "self_attn.k_norm.weight": [head_size],
    }
    mixture = mlp("mlp.shared_expert", hidden, inner) | {
        "mlp.shared_expert_gate.weight": [1, hidden],
        "mlp.gate.weight": [experts, hidden],
        "mlp.experts.gate_up_proj": [experts, 2 * inner, hidden],
        "mlp.experts.down_proj": [experts, hidden, inner],
    }
    config |= {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": kv_heads,
        "linear_num_value_heads": heads,
        "num_experts": experts,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": inner,
        "shared_expert_intermediate_size": inner,
    }
    return [recurrent | mixture, attention | mixture], config


FAMILIES = {"llama": llama, "qwen3_5_moe": qwen3_5_moe}


def value_range(family: str, name: str, shape: list[int]) -> tuple[float, float]:
    if name.endswith(("A_log", "dt_bias")):
        # A state fades over tens of tokens.
        return -2.5, -1.0
    if len(shape) == 1:
        adds_one = family != "llama" and "linear_attn" not in name
        return 0.5 - adds_one, 1.5 - adds_one
    is_sharp = any(part in name for part in ("embed_tokens", "lm_head", "q_proj", "k_proj"))
    factor = ROUTER_SHARPNESS if ".gate." in name else SHARPNESS if is_sharp else 1
    bound = factor * math.sqrt(3 / shape[-1])
    return -bound, bound


def write(folder: Path, family: str, small: bool) -> int:
    """Gives the size of the vocabulary."""
    layers, config = FAMILIES[family](small)
    hidden, vocabulary = config["hidden_size"], len(tokenizer()["model"]["vocab"])
    norms = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
    shapes = {
        f"model.layers.{index}.{name}": shape
        for index, layer in enumerate(layers)
        for name, shape in (layer | norms).items()
    }
    shapes |= {
        "model.norm.weight": [hidden],
        "model.embed_tokens.weight": [vocabulary, hidden],
        "lm_head.weight": [vocabulary, hidden],
    }

    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, shape in shapes.items():
        start = len(data)
        data += uniform(name.removesuffix(".weight"), math.prod(shape), *value_range(family, name, shape))
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config |= {
        "num_hidden_layers": len(layers),
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    settings = {"eos_token": END, "chat_template": TEMPLATE}
    for name, contents in [("config", config), ("tokenizer", tokenizer()), ("tokenizer_config", settings)]:
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return vocabulary
