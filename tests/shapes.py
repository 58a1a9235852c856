"""The configs of models that are too large to download."""

import dataclasses

from dtjax.model.config import parse_config

LLAMA_8B_JSON = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LLAMA_70B_JSON = LLAMA_8B_JSON | {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
LLAMA_8B, LLAMA_70B = (
    dataclasses.replace(parse_config(raw, "Llama"), dtype="bfloat16")
    for raw in (LLAMA_8B_JSON, LLAMA_70B_JSON)
)
