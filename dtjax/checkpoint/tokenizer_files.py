"""Which files make up a checkpoint's tokenizer."""

from dtjax.checkpoint.files import ModelFiles

_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# A model's identity covers these.
MAIN_FILES = ("tokenizer.json", _SETTINGS, "special_tokens_map.json", _TEMPLATE)
# transformers reads these too, where they exist. They act only through a prompt's ids.
OTHER_FILES = ("added_tokens.json", _TOOL_TEMPLATE)


def adapter_tokenizer(adapter: ModelFiles, base: ModelFiles) -> ModelFiles:
    """Returns the files of an adapter's tokenizer: its own, and the base's where it has none."""
    if adapter.find("tokenizer.json"):
        return adapter
    names = (*MAIN_FILES, *OTHER_FILES)
    from_adapter = {name: path for name in names if (path := adapter.find(name))}
    if not from_adapter:
        return base

    base.require("tokenizer.json")
    inherited = {*names, "config.json", "LICENSE"}
    # A template in a file wins over one in the settings, so the base's would hide the adapter's.
    if _TEMPLATE in from_adapter or adapter.read_json(_SETTINGS).get("chat_template"):
        inherited -= {_TEMPLATE, _TOOL_TEMPLATE}
    from_base = {name: path for name in inherited if (path := base.find(name))}
    return ModelFiles.gathered(adapter.name, from_base | from_adapter)
