"""The tokenizer of an export, with its chat templates and what the tokens were made for."""

import json
import pathlib
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.chat import placements, templates, trust
from dtjax.chat.layouts import SPARE_TOKEN
from dtjax.checkpoint.target import Target
from dtjax.checkpoint.tokenizer_files import PIECES_FILE
from dtjax.export.chat_template import DEFAULT, defended_templates
from dtjax.export.folder import TEMPLATE_FOLDER, write_json
from dtjax.export.sentence_piece import pieces_file, spaces_only_the_start
from dtjax.export.transformers_4 import GENERIC_TOKENIZER, tokenizer_config_for_both

_SPECIAL_TOKEN_FIELDS = {
    "single_word": False,
    "lstrip": False,
    "rstrip": False,
    "normalized": False,
    "special": True,
}


def write_tokenizer(folder: pathlib.Path, target: Target, spellings: Sequence[str] = ()) -> None:
    """Writes the files from which transformers loads a tokenizer that gives the measured prompts.

    Args:
        folder: Where to write.
        target: The model, with its tokenizer, prompt and trust policy.
        spellings: The defensive tokens to add to the vocabulary, and to write into prompts.
            An adapter has none, since PEFT adds its tokens.
    """
    checkpoint, builder = target.model.checkpoint, target.builder
    tokenizer_json = json.loads(builder.tokenizer.serialised())
    config = tokenizer_config_for_both(checkpoint.files.read_json("tokenizer_config.json"))
    if spellings:
        # Ids must be consecutive, so the spare rows of a padded table get names too.
        spare_ids = range(builder.tokenizer.size, checkpoint.config.vocab_size)
        names = [*map(SPARE_TOKEN.format, spare_ids), *spellings]
        tokenizer_json["added_tokens"] += [
            {"id": id_, "content": name} | _SPECIAL_TOKEN_FIELDS
            for id_, name in enumerate(names, spare_ids.start)
        ]
    else:
        # An adapter has no config.json, by which transformers overrules a class that would split
        # text otherwise. This class takes tokenizer.json as it is.
        config["tokenizer_class"] = GENERIC_TOKENIZER
    config["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in tokenizer_json["added_tokens"]
    }

    # An adapter's prompt starts with its own text, so only baked tokens displace the space.
    restores_space = bool(spellings) and spaces_only_the_start(tokenizer_json)
    if restores_space:
        # Or llama.cpp adds a space after every control token. transformers' Llama class would
        # rebuild the tokenizer from this setting, whereas the generic one ignores it.
        config |= {"add_prefix_space": False, "tokenizer_class": GENERIC_TOKENIZER}
    prefix, around = "".join(spellings), ("", "")
    if target.placement == placements.DATA:
        prefix, around = "", placements.around(spellings)
    chat_templates = defended_templates(builder, prefix, target.trust, restores_space, around)
    config["chat_template"] = _as_setting(chat_templates)
    # The template has the one BOS, after the tokens, so a server should add no other.
    config["add_bos_token"] = False
    config.pop("vocab_size", None)
    config[trust.EXPORT_KEY] = target.trust
    config[placements.EXPORT_KEY] = target.placement
    if builder.template != templates.SPLIT:  # which an export that records nothing is taken to have
        config[templates.EXPORT_KEY] = builder.template.record

    write_json(folder / "tokenizer.json", tokenizer_json)
    write_json(folder / "tokenizer_config.json", config)
    if special := checkpoint.files.read_json("special_tokens_map.json"):
        write_json(folder / "special_tokens_map.json", special)
    if spellings and (pieces := pieces_file(tokenizer_json, checkpoint.files)):
        shutil.copyfile(pieces, folder / PIECES_FILE)
    for name, template in chat_templates.items():
        path = folder / _template_filename(name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, "utf-8")


def _as_setting(chat_templates: Mapping[str, str]) -> Any:
    """Returns the templates as tokenizer_config.json holds them, where older readers look."""
    if chat_templates.keys() == {DEFAULT}:
        return chat_templates[DEFAULT]
    return [{"name": name, "template": text} for name, text in chat_templates.items()]


def _template_filename(name: str) -> str:
    if name == DEFAULT:
        return "chat_template.jinja"
    if not re.fullmatch(r"[\w .-]+", str(name)):
        raise DtjaxError(
            f"the chat template {name!r} cannot be saved under that name; rename it in the model's"
            " tokenizer_config.json"
        )
    return f"{TEMPLATE_FOLDER}/{name}.jinja"
