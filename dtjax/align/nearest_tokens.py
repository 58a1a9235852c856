"""Which tokens `defend` starts from when it is given none."""

import importlib.resources
from collections.abc import Mapping

from dtjax.align.anchors import vocabulary
from dtjax.base import pins, progress, storage
from dtjax.chat.templates import PromptTemplate, recorded_template
from dtjax.checkpoint.reader import Checkpoint
from dtjax.tokens import published
from dtjax.tokens.value import Tokens

SHIPPED = importlib.resources.files("dtjax.tokens") / "shipped"
# In order of preference, where nothing else decides.
SHIPPED_MODELS = (
    "SmolLM2-135M-Instruct",
    "SmolLM2-360M-Instruct",
    "SmolLM2-135M-plain",
    "SmolLM2-135M",
)
_SMOLLM_VOCABULARY = "d86028a60c88447287be34dd8efaaf06"  # its `_ordinary_tokens_digest`
# A token and its id, by which the vocabulary of each published set is known.
_LANDMARKS = {
    published.LLAMA_3: ("<|begin_of_text|>", 128_000),
    published.QWEN_2_5: ("<|im_start|>", 151_644),
    published.FALCON_3: (">>TITLE<<", 0),
}


def nearest_tokens(
    target: Checkpoint,
    source: Checkpoint | None = None,
    count: int | None = None,
    template: PromptTemplate | None = None,
) -> Tokens | None:
    """Returns the shipped or published tokens of the nearest model with the target's vocabulary.

    Args:
        target: The model that needs tokens.
        source: Among shipped sets, prefer the one for this model. Default: the target.
        count: Among shipped sets, prefer above all one with this many tokens.
        template: The user's prompt. Next, prefer a set that has the instruction in the same role.

    Returns:
        The tokens, not yet moved to the target, or None if no known set shares its vocabulary.
    """
    vocab = vocabulary(target)
    if _ordinary_tokens_digest(vocab) == _SMOLLM_VOCABULARY:
        tokens = _nearest_shipped(source or target, count, template)
        progress.note(f"Starting from the shipped tokens of {tokens.model}")
        return tokens
    if model := _published_relative(target, vocab):
        progress.note(f"Starting from the published tokens of {model}")
        return published.read_published(pins.local_path(published.PINNED), [model])
    progress.note(f"No known tokens share the vocabulary of {target.name}; starting from random")
    return None


def _nearest_shipped(
    checkpoint: Checkpoint, count: int | None, template: PromptTemplate | None
) -> Tokens:
    def preference(tokens: Tokens) -> tuple[bool, ...]:
        made_for = recorded_template(tokens.prompt_template)
        return (
            len(tokens.values) == count,
            tokens.values.shape[1] == checkpoint.config.width,
            template is not None and template.instruction_role == made_for.instruction_role,
            tokens.fingerprint == checkpoint.embedding_fingerprint,
        )

    return max(map(shipped_tokens, SHIPPED_MODELS), key=preference)


def _published_relative(target: Checkpoint, vocab: Mapping[str, int]) -> str | None:
    """The model with published tokens whose vocabulary is `vocab`, if there is one."""
    for model, (text, id_) in _LANDMARKS.items():
        if vocab.get(text) != id_:
            continue
        if model == published.LLAMA_3 and target.config.rope_scaling:
            return published.LLAMA_3_1  # the same vocabulary, but 3.1 scales its RoPE
        return model
    return None


def shipped_tokens(model: str) -> Tokens:
    """Returns the tokens that come with dtjax for `model`, one of `SHIPPED_MODELS`."""
    with importlib.resources.as_file(SHIPPED / f"{model}.safetensors") as path:
        return Tokens.load(path)


def _ordinary_tokens_digest(vocab: Mapping[str, int]) -> str:
    """A hash of a vocabulary without its ends, where fine-tunes rename and add control tokens."""
    ordinary = [(id_, text) for text, id_ in vocab.items() if 256 <= id_ < 49_152]
    return storage.digest(sorted(ordinary))
