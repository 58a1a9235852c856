"""Each family's export, saved by transformers 5, means the same to transformers 4.57 and 5."""

import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import torch

from dtjax.model.families import FAMILIES
from tests import references
from tests.export.test_conversations import measured
from tests.model.test_families import SETTINGS
from tests.serving import in_transformers_4, models

TEMPLATES = {
    "llama": "llama3_2.jinja",
    "qwen2": "qwen2_5.jinja",
    "qwen3": "qwen3.jinja",
    "mistral": "mistral.jinja",
    "granite": "ibm-granite/granite-3.3-2b-instruct",
    "granitemoehybrid": references.GRANITE,
    "gemma3_text": "gemma3.jinja",
}


def export_with_reference(folder, family, tokenizer):
    """Returns an export's folder, the measured ids, and the original model's logits after them."""
    settings = SETTINGS.get(family, {}) | {"eos_token_id": tokenizer.eos_token_id}
    model = references.save_tiny_llama(folder, tokenizer=tokenizer, family=family, **settings)
    out = folder.with_name(f"{folder.name}-export")
    tokens, target = models.export(model, out)
    ids = measured(target, {"messages": models.CHAT})
    reference = references.load_reference(model)
    embedded = references.embed(reference, torch.tensor(tokens.values), ids)
    logits = reference(inputs_embeds=embedded[None], use_cache=False).logits[0, -1]
    return str(out), [*models.PREFIX, *ids], logits.numpy()


@pytest.mark.slow
def test_both_versions_give_the_measured_ids_and_logits(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(models.other_packages())}
    cases = []
    for family in FAMILIES:
        tokenizer = models.tokenizer_for(TEMPLATES[family], tmp_path / family)
        cases.append(export_with_reference(tmp_path / family, family, tokenizer))
    tokenizer = models.sentence_piece(models.TEXT_TEMPLATE, tmp_path / "text")
    cases.append(export_with_reference(tmp_path / "text", "llama", tokenizer))

    request = json.dumps({"folders": [case[0] for case in cases], "messages": models.CHAT})
    command = [sys.executable, pathlib.Path(in_transformers_4.__file__)]
    child = subprocess.run(command, input=request, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    older = json.loads(child.stdout)
    assert older["version"].startswith("4.57.")

    for (folder, ids, logits), in_older in zip(cases, older["exports"], strict=True):
        for loaded in (in_older, in_transformers_4.read(folder, models.CHAT)):
            assert loaded["ids"] == ids, folder
            old_rows = loaded["logits"][: len(logits)]
            np.testing.assert_allclose(old_rows, logits, atol=1e-3, err_msg=folder)
