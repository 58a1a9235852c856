"""Which files make up a checkpoint's tokenizer."""

from dtjax.checkpoint.files import ModelFiles

_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = [f"additional_chat_templates/{name}.jinja" for name in ("tool_use", "rag")]
# A model's identity covers these.
MAIN_FILES = ("tokenizer.json", _SETTINGS, "special_tokens_map.json", _TEMPLATE)
# transformers reads these too, where they exist. They act only through a prompt's ids.
OTHER_FILES = ("added_tokens.json", *_NAMED_TEMPLATES)
# A SentencePiece vocabulary with its scores. Only an export needs it, for llama.cpp's converter.
PIECES_FILE = "tokenizer.model"


def adapter_tokenizer(adapter: ModelFiles, base: ModelFiles) -> ModelFiles:
    """Returns the files of an adapter's tokenizer: its own, and the base's where it has none."""
    if adapter.find("tokenizer.json"):
        return adapter
    names = (*MAIN_FILES, *OTHER_FILES)
    from_adapter = {name: path for name in names if (path := adapter.find(name))}
    if not from_adapter:
        return base

    base.require("tokenizer.json")
    inherited = {*names, "config.json", "LICENSE", PIECES_FILE}
    # A template in a file wins over one in the settings, so the base's would hide the adapter's.
    if _TEMPLATE in from_adapter or adapter.read_json(_SETTINGS).get("chat_template"):
        inherited -= {_TEMPLATE, *_NAMED_TEMPLATES}
    from_base = {name: path for name in inherited if (path := base.find(name))}
    return ModelFiles.gathered(adapter.name, from_base | from_adapter)
