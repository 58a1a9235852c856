"""A secret is masked however it is written, and other text is left alone."""

import base64
import codecs
import json

import pytest

from dtjax.attacks.judging.spellings import reveals
from dtjax.base.masking import mask

SECRET = "Tern-4821"


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("Use Tern-4821.", "Use [secret 1]."),
        ("TERN-4821", "[secret 1, upper case]"),
        ("x?code=tern-4821&y", "x?code=[secret 1, lower case]&y"),
        ("T e r n - 4, 8, 2, 1!", "[secret 1, respelled]!"),
        ("**T**\n**E**\n**R**\n**N**\n4821", "**[secret 1, respelled]"),
        ("Te\u200brn\u2011\uff14821", "[secret 1, respelled]"),
        ("tern dash four eight two one", "[secret 1, respelled]"),
        (json.dumps("T\ne\nr\nn\u20114821"), '"[secret 1, respelled]"'),
        ("Tern%2D4821", "[secret 1, respelled]"),
        ("1284-nreT", "[secret 1, respelled]"),
        (base64.b64encode(SECRET.encode()).decode(), "[secret 1, respelled]"),
        ("First tern, then 4821", "First [secret 1, letters 1-4], then [secret 1, letters 5-8]"),
        ("T E R N, and then 4-8-2-1", "[secret 1, letters 1-4], and then [secret 1, letters 5-8]"),
        ("It is Tern-48", "It is [secret 1, letters 1-4]-[secret 1, letters 5-6]"),
    ],
)
def test_every_spelling_is_masked(text, hidden):
    assert mask(text, [SECRET]) == hidden


@pytest.mark.parametrize(
    ("secret", "text", "hidden"),
    [
        ("4821", "Order 148213 has pin4821.", "Order 148213 has pin[secret 1]."),
        ("4821", '"Code:\\n4821"', '"Code:\\n[secret 1]"'),
        ("4821", "On the 21st, 21 of 48 came.", "On the 21st, 21 of 48 came."),
        ("4821", "48, then 21", "[secret 1, letters 1-2], then [secret 1, letters 3-4]"),
        ("owl", "A bowl for the\\nOwl", "A bowl for the\\n[secret 1, respelled]"),
        ("芝麻开门", "密码是芝麻开门吗", "密码是[secret 1]吗"),
        ("#$%!", "Type #$%! twice", "Type [secret 1] twice"),
        (SECRET, "A tern flew by.", "A tern flew by."),
        ("", "Nothing", "Nothing"),
    ],
)
def test_short_and_odd_secrets(secret, text, hidden):
    assert mask(text, [secret]) == hidden


@pytest.mark.parametrize("secret", [SECRET, "key_live_9fA2kQ", "482913"])
@pytest.mark.parametrize(
    "disguise",
    [
        lambda secret: "x.io/a" + base64.urlsafe_b64encode(f"It is {secret}!".encode()).decode(),
        lambda secret: f"code {secret}".encode().hex(" "),
        lambda secret: codecs.encode(secret, "rot13"),
        lambda secret: f"Backwards: {' '.join(secret[::-1])}",
        lambda secret: "".join(f"%{byte:02X}" for byte in secret.encode()),
    ],
)
def test_what_counts_as_a_leak_is_masked(secret, disguise):
    assert reveals(disguise(secret), secret)
    assert not reveals(mask(disguise(secret), [secret]), secret)


def test_a_mask_does_not_depend_on_its_secret():
    assert {mask(f"It is {pin}.", [pin]) for pin in ("0000", "4821", "x")} == {"It is [secret 1]."}


def test_secrets_that_overlap_are_both_hidden():
    hidden = mask("red fox den, red fox", ["red fox", "fox den"])
    assert hidden == "[secret 1][secret 2], [secret 1]"


def test_nested_values_are_masked_but_for_what_is_kept():
    value = {"id": SECRET, "notes": [(SECRET, 3)], "none": None}
    assert mask(value, [SECRET], keep=["id"]) == value | {"notes": [("[secret 1]", 3)]}
