"""What a run of the benchmark measures, and how much work each row has."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """How much work each row has."""

    repeats: int  # turns for each side
    steps: int  # training steps in a turn
    batch_size: int | None  # examples in a step; None for dtjax's default
    rows: int  # tasks to answer
    new_tokens: int  # the most in an answer
    gcg_candidates: int = 128  # in a step
    system_tokens: int = 1000  # in the system prompt that rows share
    long_prompt_tokens: int = 30_000
    table_shape: tuple[int, int] = (128_256, 4096)  # of an embedding table; Llama-3.1-8B's
    scipy_dtypes: tuple[str, ...] = ("float32",)
    searches_once: bool = False  # peers keep the type and batch size that the first model found
    shared_stride: int = 1  # behind the system prompt, PEFT is timed on one example in this many


FULL = Sizes(
    repeats=2,
    steps=4,
    batch_size=None,
    rows=208,
    new_tokens=128,
    scipy_dtypes=("float32", "float64"),
)
QUICK = Sizes(
    repeats=1,
    steps=1,
    batch_size=None,
    rows=32,
    new_tokens=32,
    searches_once=True,
    shared_stride=4,
)
TINY = Sizes(
    repeats=1,
    steps=1,
    batch_size=2,
    rows=2,
    new_tokens=4,
    gcg_candidates=8,
    system_tokens=50,
    long_prompt_tokens=1000,
    table_shape=(2000, 64),
)


class Options(NamedTuple):
    """The command line's choices. `--help` describes them."""

    sizes: Sizes
    models: tuple[str, ...]
    tasks: str | None
    dtype: str | None
    against: str | None
    tiny: bool
