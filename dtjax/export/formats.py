"""The files of each format of export."""

import pathlib
import shutil

import numpy as np
from jaxtyping import Float

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.chat.layouts import LAYOUTS
from dtjax.chat.placements import DATA
from dtjax.chat.trust import TOOLS_POLICY
from dtjax.checkpoint.target import Target
from dtjax.export.baked import write_vocabulary, write_weights
from dtjax.export.ollama import write_modelfiles
from dtjax.export.prompt_adapter import write_adapter


def write_model(
    folder: pathlib.Path,
    export_format: str,
    target: Target,
    tokens: Float[np.ndarray, "k d"],
    dtype: str | None,
) -> None:
    """Writes all that a runtime loads.

    Args:
        folder: Where to write.
        export_format: "hf", "gguf", "ollama" or "peft".
        target: The model, with its tokenizer, prompt and trust policy.
        tokens: The soft tokens.
        dtype: The type in which to store weights, or None for the format's own.
    """
    builder = target.builder
    if target.trust == TOOLS_POLICY and builder.chat_template and builder.layout in LAYOUTS:
        progress.warn(
            f"with --trust tools, the export writes every request with the model's own template, as"
            f" logs are tested; tasks that were tested in the {builder.layout} layout will differ"
        )
    if export_format == "peft" and target.placement == DATA:
        raise DtjaxError(
            "a PEFT adapter puts tokens only before the prompt, and these stand at the data; export"
            " with --format hf, which transformers loads"
        )
    if export_format == "peft":
        write_adapter(folder, target, tokens)
        return

    # The small files come first, so that a refusal does not wait for the weights.
    new_rows = write_vocabulary(folder, target, tokens, dtype)
    if licence := target.model.checkpoint.files.find("LICENSE"):
        shutil.copyfile(licence, folder / licence.name)
    if export_format == "hf":
        write_weights(folder, target.model.checkpoint, new_rows, dtype)
        return
    if export_format == "ollama":
        write_modelfiles(folder, target)
    from dtjax.export.gguf_file import write_gguf  # only these two formats need `gguf`

    write_gguf(folder, target, new_rows, dtype)
