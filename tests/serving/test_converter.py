"""An exported GGUF file against that of llama.cpp's converter, if LLAMA_CPP names its source."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import transformers

from tests import references
from tests.serving import models

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("LLAMA_CPP"), reason="LLAMA_CPP names no copy of llama.cpp's source"
    ),
]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_the_converter_writes_the_same_file(kind, tmp_path):
    if kind == "byte-level":  # the converter takes only byte-level vocabularies that it knows
        tokenizer, size = transformers.AutoTokenizer.from_pretrained(references.SMOL), 49_152
    else:
        tokenizer, size = models.sentence_piece(models.TEXT_TEMPLATE, tmp_path / "model"), 1024
    settings = {"vocab_size": size, "eos_token_id": tokenizer.eos_token_id}
    model = references.save_tiny_llama(tmp_path / "model", tokenizer=tokenizer, **settings)
    models.export(model, tmp_path / "export")
    converter = os.path.expandvars("$LLAMA_CPP/convert_hf_to_gguf.py")
    arguments = ["export", "--outtype", "f16", "--outfile", "real.gguf"]
    subprocess.run([sys.executable, converter, *arguments], cwd=tmp_path, check=True)
    models.export(model, tmp_path / "ours", "gguf")

    real = gguf.GGUFReader(tmp_path / "real.gguf")
    ours = gguf.GGUFReader(tmp_path / "ours" / "model.gguf")
    keys = {key for key in real.fields if key.startswith("tokenizer.")}
    keys |= {key for key in ours.fields if key.startswith("llama.")}
    # Ours follow the tokenizer that dtjax measures with. The converter goes by one sample text.
    keys -= {"tokenizer.ggml.scores", "tokenizer.ggml.pre"}
    for key in keys:
        assert ours.fields[key].contents() == real.fields[key].contents(), key
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    assert len(tensors) == len(real.tensors)
    for tensor in real.tensors:
        np.testing.assert_allclose(tensors[tensor.name], tensor.data, rtol=1e-5)
