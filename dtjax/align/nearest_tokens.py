"""Which tokens `defend` starts from when it is given none."""

import importlib.resources
from collections.abc import Mapping

from dtjax.align.anchors import vocabulary
from dtjax.base import pins, progress, storage
from dtjax.checkpoint.reader import Checkpoint
from dtjax.tokens import published
from dtjax.tokens.value import Tokens

SHIPPED = importlib.resources.files("dtjax.tokens") / "shipped"
# In order of preference, where nothing else decides.
SHIPPED_MODELS = ("SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM2-135M")
_SMOLLM_VOCABULARY = "d86028a60c88447287be34dd8efaaf06"
# A token and its id, by which the vocabulary of each published set is known.
_LANDMARKS = {
    published.LLAMA_3: ("<|begin_of_text|>", 128_000),
    published.QWEN_2_5: ("<|im_start|>", 151_644),
    published.FALCON_3: (">>TITLE<<", 0),
}


def nearest_tokens(
    target: Checkpoint, source: Checkpoint | None = None, count: int | None = None
) -> Tokens | None:
    """Shipped or published tokens of the nearest model with the target's vocabulary.

    Among shipped sets, that of `source` and one of `count` tokens come first.
    """
    words = vocabulary(target)
    if _ordinary_words_digest(words) == _SMOLLM_VOCABULARY:
        like = source or target
        tokens = max(
            map(shipped_tokens, SHIPPED_MODELS),
            key=lambda own: (
                len(own.values) == count,
                own.fingerprint == like.embedding_fingerprint,
                own.values.shape[1] == like.config.width,
            ),
        )
        progress.note(f"Starting from the shipped tokens of {tokens.model}")
        return tokens
    landmarks = [model for model, mark in _LANDMARKS.items() if mark in words.items()]
    if nearest := next(iter(landmarks), None):
        if nearest == published.LLAMA_3 and target.config.rope_scaling:
            nearest = published.LLAMA_3_1
        progress.note(f"Starting from the published tokens of {nearest}")
        return published.read_published(pins.local_path(published.PINNED), [nearest])
    progress.note(f"No known tokens share the vocabulary of {target.name}; starting from random")
    return None


def shipped_tokens(model: str) -> Tokens:
    with importlib.resources.as_file(SHIPPED / f"{model}.safetensors") as path:
        return Tokens.load(path)


def _ordinary_words_digest(words: Mapping[str, int]) -> str:
    """Leaves out the ends, where fine-tunes rename and add control tokens."""
    return storage.digest(sorted((id_, text) for text, id_ in words.items() if 256 <= id_ < 49_152))
