"""The tokens as a PEFT prompt-tuning adapter."""

import json
import pathlib

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.reader import Checkpoint
from dtjax.export.chat_template import defended_template


def write_adapter(
    folder: pathlib.Path,
    checkpoint: Checkpoint,
    builder: PromptBuilder,
    tokens: Float[np.ndarray, "k d"],
) -> None:
    """Writes a PEFT prompt-tuning adapter, and the chat template that it was measured with.

    Args:
        folder: Where to write.
        checkpoint: The model that the adapter is for.
        builder: Gives the prompt layout.
        tokens: The adapter's virtual tokens.
    """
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
    weights = {"prompt_embeddings": tokens}
    safetensors.numpy.save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    template = defended_template(builder, prefix="")
    (folder / "chat_template.jinja").write_text(template, "utf-8")
