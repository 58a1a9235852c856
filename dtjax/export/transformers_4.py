"""Settings under the names that transformers 4 and llama.cpp's converter read.

transformers 5 reads these names too, but saves a checkpoint with newer ones.
"""

from typing import Any

GENERIC_TOKENIZER = "PreTrainedTokenizerFast"
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def model_config_for_both(stated: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a config.json that means the same to transformers 4 and 5."""
    config = dict(stated)
    ropes = config.get("rope_parameters") or {}
    # Gemma 3 has one RoPE for the layers with a window, and one for the others.
    if "rope_theta" in (local_rope := ropes.get("sliding_attention") or {}):
        config["rope_local_base_freq"] = local_rope["rope_theta"]
    rope = dict(ropes.get("full_attention", ropes) or {})
    if not config.get("rope_scaling"):  # which would overrule `rope_parameters`
        if "rope_theta" in rope:
            config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            config["rope_scaling"] = rope
    # llama.cpp's converter looks for this setting of Llama 3.1's RoPE here, or else takes 8192.
    if length := (config.get("rope_scaling") or {}).get(_ORIGINAL_LENGTH):
        config.setdefault(_ORIGINAL_LENGTH, length)
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention"] * config["num_hidden_layers"]  # no other kind runs
    return config


def tokenizer_config_for_both(stated: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a tokenizer_config.json that transformers 4 and 5 both load."""
    config = dict(stated)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = GENERIC_TOKENIZER
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 wants an object there
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
