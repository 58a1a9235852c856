"""The tokens as a PEFT prefix-tuning adapter: the keys and values that they give each layer.

PEFT numbers a padded prompt's positions from the end of such a prefix, so a row of a batch is
answered as it is alone. It puts the embeddings of a prompt-tuning adapter before the padding.
"""

import pathlib

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Float

from dtjax.checkpoint.target import Target
from dtjax.defense.defense import with_soft_tokens
from dtjax.export.folder import write_json
from dtjax.export.tokenizer_files import write_tokenizer
from dtjax.model.decoder import run_packed
from dtjax.model.weights import Params
from dtjax.runtime.packing import pack


def write_adapter(folder: pathlib.Path, target: Target, tokens: Float[np.ndarray, "k d"]) -> None:
    """Writes a PEFT adapter, and the tokenizer that it was measured with.

    Args:
        folder: Where to write.
        target: The model that the adapter is for, with its tokenizer, prompt and trust policy.
        tokens: The soft tokens.
    """
    checkpoint = target.model.checkpoint
    config = checkpoint.config
    settings = {
        "peft_type": "PREFIX_TUNING",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.name,
        "revision": checkpoint.revision,
        "inference_mode": True,
        "num_virtual_tokens": len(tokens),
        "token_dim": config.num_kv_heads * config.head_dim,
        "num_transformer_submodules": 1,
        "num_attention_heads": config.num_kv_heads,
        "num_layers": config.num_layers,
    }
    write_json(folder / "adapter_config.json", settings)
    weights = {"prompt_embeddings": _prefix(target.model.params, tokens)}
    safetensors.numpy.save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    write_tokenizer(folder, target)


def _prefix(params: Params, tokens: Float[np.ndarray, "k d"]) -> Float[np.ndarray, "k size"]:
    """Returns each token's keys and values, in PEFT's order: by layer, keys first, by head."""
    (packed,) = pack([with_soft_tokens(len(tokens), ())], params.placement.plan)
    _, key_values = jax.jit(run_packed)(params, tokens, packed.batch)
    stacked = np.stack(key_values).astype(np.float32)  # [2, layers, shards, kv, columns, head]
    by_column = stacked.transpose(2, 4, 1, 0, 3, 5).reshape(packed.batch.ids.size, -1)
    return np.ascontiguousarray(by_column[packed.places[0]])
