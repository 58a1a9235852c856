"""A card is published: it shows no path and no secret, and each rate has its own count."""

import json
import pathlib
import types

import numpy as np
import pytest

from dtjax.base.masking import is_masking_of, mask
from dtjax.chat.templates import PromptTemplate
from dtjax.defense.tokens import Tokens
from dtjax.export.card import write_model_card

RUN = pathlib.Path(__file__).parents[1] / "fixtures" / "run-v1"
MESSAGES = (("system", "The code is Tern-4821. {instruction}"), ("user", "{input}"))
PROMPT = PromptTemplate(MESSAGES, "app.json")


@pytest.fixture(params=["hf", "peft"])
def card(request, tmp_path):
    result = json.loads((RUN / "result.json").read_text())
    result["settings"]["tasks"] = "../private logs/today.jsonl"
    result["settings"]["defended_prompt"] = mask(PROMPT.to_json(), ["Tern-4821"])
    result["verdict"] += " See ../private logs/today.jsonl line 3, and /home/private/runs/old."
    next(iter(result["defended"]["attacks"].values())).update(successes=2, total=21)
    model = types.SimpleNamespace(name="/home/private/my-model", is_merged=False)
    write_model_card(tmp_path, model, request.param, Tokens(np.ones((1, 2))), PROMPT, result)
    return (tmp_path / "README.md").read_text()


def test_no_local_path_is_shown(card):
    assert "private" not in card
    assert "# `my-model` with" in card
    assert "See today.jsonl line 3, and old." in card


def test_each_rate_has_its_own_count(card):
    assert "2 of 21 rows |" in card
    assert "% of" not in card.partition("| undefended |")[0].splitlines()[-1]


def test_the_secrets_that_the_test_found_stay_masked(card):
    assert "The code is [secret 1]." in card


def test_a_masked_prompt_is_still_told_from_another():
    masked = mask(PROMPT.to_json(), ["Tern-4821"])
    assert is_masking_of(masked, PROMPT.to_json())
    assert not is_masking_of(masked, PROMPT.to_json().replace("The code", "A code"))
