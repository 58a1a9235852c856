"""The tests' GGUF writer against llama.cpp's converter, if LLAMA_CPP names a copy of its source."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import transformers

from tests import llama_cpp, references
from tests.serving import models
from tests.serving.test_card_commands import card_of

pytestmark = pytest.mark.skipif(
    not os.environ.get("LLAMA_CPP"), reason="LLAMA_CPP names no copy of llama.cpp's source"
)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_the_cards_command_writes_what_the_stand_in_does(kind, tmp_path):
    if kind == "byte-level":  # the converter takes only byte-level vocabularies that it knows
        tokenizer, size = transformers.AutoTokenizer.from_pretrained(references.SMOL), 49_152
    else:
        tokenizer, size = models.sentence_piece(models.TEXT_TEMPLATE, tmp_path / "model"), 1024
    settings = {"vocab_size": size, "eos_token_id": tokenizer.eos_token_id}
    model = references.save_tiny_llama(tmp_path / "model", tokenizer=tokenizer, **settings)
    models.export(model, tmp_path / "export")
    _, *arguments = map(os.path.expandvars, card_of(tmp_path / "export")[1][0])
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)

    real = gguf.GGUFReader(tmp_path / arguments[-1])
    ours = gguf.GGUFReader(llama_cpp.convert(tmp_path / "export", tmp_path / "ours.gguf", "smollm"))
    keys = {key for key in real.fields if key.startswith("tokenizer.")}
    keys |= {key for key in ours.fields if not key.startswith("GGUF.")}
    for key in keys:
        assert ours.fields[key].contents() == real.fields[key].contents(), key
    tensors = {tensor.name: tensor.data for tensor in ours.tensors}
    assert len(tensors) == len(real.tensors)
    for tensor in real.tensors:
        np.testing.assert_allclose(tensors[tensor.name], tensor.data, rtol=1e-5)
