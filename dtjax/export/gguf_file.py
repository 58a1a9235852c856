"""The model with its tokens as one GGUF file, which llama.cpp and Ollama load."""

import dataclasses
import pathlib
import tempfile
from collections.abc import Iterator

import gguf
import ml_dtypes
import numpy as np
from jaxtyping import Float

from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.target import Target
from dtjax.export import baked
from dtjax.export.gguf_vocabulary import add_vocabulary
from dtjax.export.serving import GGUF_FILE, longest_context
from dtjax.model.config import ModelConfig
from dtjax.model.rope import rope_frequencies
from dtjax.model.rope_settings import LinearScaling, Llama3Scaling
from dtjax.model.tensors import EMBEDDING, FINAL_NORM, HEAD, layer_tensors

# llama.cpp's architecture for each family.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "granite": "granite",
    "granitemoehybrid": "granite",
    "gemma3_text": "gemma3",
}
_ROTATE_NEIGHBOURS = ("llama", "granite")  # where transformers pairs a head's two halves
_LARGEST_GEMMA_LAYERS = 62  # by which llama.cpp knows the model whose attention scale differs
# From the decoder's name for each part of a layer to llama.cpp's.
_LAYER_NAMES = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "mlp_output_norm": "post_ffw_norm",
}
# For each --dtype: the type of the matrices, in NumPy and in GGUF, and the type of the file.
_MATRIX_TYPES = {
    None: (np.float16, "F16", "MOSTLY_F16"),
    "bfloat16": (ml_dtypes.bfloat16, "BF16", "MOSTLY_BF16"),
    "float32": (np.float32, "F32", "ALL_F32"),
}


def write_gguf(
    folder: pathlib.Path, target: Target, new_rows: Float[np.ndarray, "k d"], dtype: str | None
) -> None:
    """Writes the GGUF file.

    Args:
        folder: Where to write. It holds what `baked.write_vocabulary` wrote.
        target: The model to copy, with its tokenizer, prompt and trust policy.
        new_rows: What that returned.
        dtype: The type in which to store matrices, or None for float16.
    """
    checkpoint = target.model.checkpoint
    matrix_type, type_name, file_type = _MATRIX_TYPES[dtype]
    architecture = ARCHITECTURES[checkpoint.config.model_type]
    writer = gguf.GGUFWriter(folder / GGUF_FILE, architecture, use_temp_file=True)
    # The tensors wait in this file, since neither memory nor /tmp may have room for them.
    writer.temp_file = tempfile.SpooledTemporaryFile(1, dir=str(folder))  # noqa: SIM115
    writer.add_name(pathlib.PurePath(checkpoint.name).name)
    writer.add_file_type(gguf.LlamaFileType[file_type])
    _add_settings(writer, checkpoint.config)
    add_vocabulary(writer, folder, target.builder.stop_ids)

    for name, tensor in _renamed(baked.tensors(checkpoint, new_rows, None), checkpoint.config):
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            matrix = _rounded(tensor, matrix_type, name)
            writer.add_tensor(name, matrix, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _rounded(tensor: np.ndarray, matrix_type: type, name: str) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(tensor.astype(np.float32), matrix_type)
    except FloatingPointError as error:
        raise DtjaxError(f"{name} is too large for float16; pass --dtype bfloat16") from error


def _add_settings(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_block_count(config.num_layers)
    writer.add_context_length(longest_context(config))
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    if config.rope_theta:
        writer.add_rope_freq_base(config.rope_theta)
    if isinstance(config.rope_scaling, LinearScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling.factor)
    if writer.arch == "granite":
        writer.add_rope_scaling_finetuned(config.rope_theta is not None)  # its switch for RoPE
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier or config.head_dim**-0.5)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_divisor)
    if writer.arch == "gemma3" and config.window:
        writer.add_sliding_window(config.window)
        writer.add_sliding_window_pattern(_window_period(config))
        writer.add_rope_freq_base_swa(config.local_rope_theta or config.rope_theta or 0)


def _window_period(config: ModelConfig) -> int:
    """Returns the n for which every n-th layer sees all the past."""
    layers = range(config.num_layers)
    for period in range(2, config.num_layers + 2):
        if config.local_layers == tuple(layer for layer in layers if (layer + 1) % period):
            return period
    raise DtjaxError("llama.cpp cannot run this pattern of layer_types; export with --format hf")


def _renamed(
    stored: Iterator[tuple[str, np.ndarray]], config: ModelConfig
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a checkpoint's tensors under llama.cpp's names, in the form that it computes with."""
    # For each stored key, the matrices in it: their names in the decoder, and in the file.
    parts = {
        EMBEDDING: [("table", "token_embd.weight")],
        HEAD: [("head", "output.weight")],
        FINAL_NORM: [("final_norm", "output_norm.weight")],
    }
    for layer in range(config.num_layers):
        for role, tensor in layer_tensors(config).items():
            module = role.removesuffix("_bias")
            name = f"blk.{layer}.{_LAYER_NAMES[module]}.{'weight' if module == role else 'bias'}"
            parts.setdefault(tensor.key.format(layer), []).append((role, name))

    for key, whole in stored:
        for (role, name), part in zip(parts[key], np.split(whole, len(parts[key])), strict=True):
            yield name, _converted(part, role, config)
    if isinstance(config.rope_scaling, Llama3Scaling):
        unscaled = dataclasses.replace(config, rope_scaling=None)
        yield "rope_freqs.weight", rope_frequencies(unscaled) / rope_frequencies(config)


def _converted(tensor: np.ndarray, role: str, config: ModelConfig) -> np.ndarray:
    architecture = ARCHITECTURES[config.model_type]
    if role in ("query", "key") and architecture in _ROTATE_NEIGHBOURS:
        halves = tensor.reshape(-1, 2, config.head_dim // 2, config.width)
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if role.endswith("_norm"):
        tensor = tensor.astype(np.float32) + config.family.norm_offset
    if role == "query_norm" and architecture == "gemma3" and config.attention_multiplier:
        # llama.cpp takes no attention scale for Gemma, so the queries make up for its own.
        is_largest = config.num_layers == _LARGEST_GEMMA_LAYERS
        assumed_size = config.width // config.num_heads if is_largest else config.head_dim
        tensor = tensor * config.attention_multiplier * assumed_size**0.5
    return tensor
