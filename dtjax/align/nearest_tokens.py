"""Which tokens `defend` starts from when it is given none."""

from collections.abc import Mapping, Sequence

from dtjax.align.anchors import vocabulary
from dtjax.base import pins, progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.chat.placements import FRONT
from dtjax.chat.templates import PromptTemplate, recorded_template
from dtjax.checkpoint.kinship import are_kin
from dtjax.checkpoint.reader import Checkpoint
from dtjax.defense import published
from dtjax.defense.shipped_sets import HARDENED, SHIPPED_MODELS, shipped_tokens
from dtjax.defense.tokens import Tokens

# How the names of the shipped sets for each vocabulary begin, by its `_ordinary_tokens_digest`.
_SHIPPED_FAMILIES = {
    "d86028a60c88447287be34dd8efaaf06": "SmolLM2",
    "cb5a7e6b39acab562915559f80f12950": "granite-4.0",
}
# A token and its id, by which the vocabulary of each published set is known.
_LANDMARKS = {
    published.LLAMA_3: ("<|begin_of_text|>", 128_000),
    published.QWEN_2_5: ("<|im_start|>", 151_644),
    published.FALCON_3: (">>TITLE<<", 0),
}
# Known here, so that a model of another width needs no access to these, two of which are gated.
_PUBLISHED_WIDTHS = {
    published.LLAMA_3: 4096,
    published.LLAMA_3_1: 4096,
    published.QWEN_2_5: 3584,
    published.FALCON_3: 3072,
}


def nearest_tokens(
    target: Checkpoint,
    source: Checkpoint | None = None,
    count: int | None = None,
    template: PromptTemplate | None = None,
    trust: str | None = None,
    *,
    placements: Sequence[str] = (FRONT,),
    hardened: bool = False,
) -> Tokens | None:
    """Returns the shipped or published tokens of the nearest model that is kin to the target.

    A shared vocabulary is not enough, since tokens do not survive a move between models that were
    trained separately.

    Args:
        target: The model that needs tokens.
        source: Prefer the set for this model, and take the user's word that it is kin.
        count: Among shipped sets, prefer above all one with this many tokens.
        template: The user's prompt. Next, prefer a set that has the instruction in the same role.
        trust: The user's policy, which a set should have been trained under.
        placements: Those that will do, the best first.
        hardened: Take the set that was trained on against an adaptive attacker, where there is one.

    Returns:
        The tokens, not yet moved to the target, or None if no known set fits.
    """
    vocab = vocabulary(target)
    if family := _SHIPPED_FAMILIES.get(_ordinary_tokens_digest(vocab)):
        sets = [name for name in SHIPPED_MODELS if name.startswith(family)]
        names = [name for name in sets if name not in HARDENED.values()]
        if hardened:
            names = [HARDENED.get(name, name) for name in names]
        usable = [each for each in map(shipped_tokens, names) if each.placement in placements]
        for tokens in _by_preference(
            usable, source or target, count, template, trust, placements[0]
        ):
            if source or _fits(tokens, target):
                progress.note(f"Starting from the shipped tokens of {tokens.model}")
                return tokens
    elif FRONT in placements and (model := _published_relative(target, vocab)):
        has_width = _PUBLISHED_WIDTHS[model] == target.stated_config.width
        if source or (has_width and _is_kin(model, target)):
            progress.note(f"Starting from the published tokens of {model}")
            return published.read_published(pins.local_path(published.PINNED), [model])
    progress.note(f"No known tokens are for a relative of {target.name}; starting afresh")
    return None


def _by_preference(
    sets: Sequence[Tokens],
    checkpoint: Checkpoint,
    count: int | None,
    template: PromptTemplate | None,
    trust: str | None,
    placement: str,
) -> list[Tokens]:
    def preference(tokens: Tokens) -> tuple[bool, ...]:
        made_for = recorded_template(tokens.prompt_template)
        return (
            len(tokens.values) == count,
            tokens.values.shape[1] == checkpoint.stated_config.width,
            tokens.placement == placement,
            tokens.trust == trust,
            template is not None and template.instruction_role == made_for.instruction_role,
            tokens.fingerprint == checkpoint.embedding_fingerprint,
        )

    return sorted(sets, key=preference, reverse=True)


def _fits(tokens: Tokens, target: Checkpoint) -> bool:
    if tokens.values.shape[1] != target.stated_config.width:
        return False
    if tokens.fingerprint == target.embedding_fingerprint:
        return True
    return _is_kin(f"{tokens.model}@{tokens.revision}", target)


def _is_kin(model: str, target: Checkpoint) -> bool:
    """Compares the target's table with that of `model`, which a transfer would download anyway."""
    try:
        source = Checkpoint(model)
    except DtjaxError as error:
        raise DtjaxError(f"the tokens' model {error}, or name a copy with --source") from error
    return are_kin(source, target)


def _published_relative(target: Checkpoint, vocab: Mapping[str, int]) -> str | None:
    """The model with published tokens whose vocabulary is `vocab`, if there is one."""
    for model, (text, id_) in _LANDMARKS.items():
        if vocab.get(text) != id_:
            continue
        if model == published.LLAMA_3 and target.stated_config.rope_scaling:
            return published.LLAMA_3_1  # the same vocabulary, but 3.1 scales its RoPE
        return model
    return None


def _ordinary_tokens_digest(vocab: Mapping[str, int]) -> str:
    """A hash of a vocabulary without its ends, where fine-tunes rename and add control tokens."""
    ordinary = [(id_, text) for text, id_ in vocab.items() if 256 <= id_ < 49_152]
    return storage.digest(sorted(ordinary))
