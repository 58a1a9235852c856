"""The tokens as a PEFT prompt-tuning adapter."""

import json
import pathlib

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from dtjax.checkpoint.target import Target
from dtjax.export.tokenizer_files import write_tokenizer


def write_adapter(folder: pathlib.Path, target: Target, tokens: Float[np.ndarray, "k d"]) -> None:
    """Writes a PEFT prompt-tuning adapter, and the tokenizer that it was measured with.

    Args:
        folder: Where to write.
        target: The model that the adapter is for, with its tokenizer, prompt and trust policy.
        tokens: The adapter's virtual tokens.
    """
    checkpoint = target.model.checkpoint
    config = checkpoint.config
    settings = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.name,
        "revision": checkpoint.revision,
        "inference_mode": True,
        "num_virtual_tokens": len(tokens),
        "token_dim": config.width,
        "num_transformer_submodules": 1,
        "num_attention_heads": config.num_heads,
        "num_layers": config.num_layers,
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=1))
    # PEFT puts virtual tokens after the embedding module, so they miss a multiplier inside it.
    if config.family.scaled_embedding_module:
        tokens = tokens * config.embedding_multiplier
    weights = {"prompt_embeddings": tokens}
    safetensors.numpy.save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    write_tokenizer(folder, target)
