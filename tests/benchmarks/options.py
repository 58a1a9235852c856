"""What a run of the benchmark measures, and how much work each row has."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """How much work each row has."""

    conversations: int  # in the real job
    reply_tokens: int | None  # the most in one of its replies; None for whole ones
    steps: int  # of training
    batch_size: int  # examples in a step
    peer_examples: int  # of each step on conversations, from which PEFT's time is scaled
    rows: int  # short prompts to answer
    new_tokens: int  # the most in an answer to one
    repeats: int = 1  # turns for each side, in the rows that are short
    system_tokens: int = 1000  # in the system message that conversations share, roughly
    table_shape: tuple[int, int] = (128_256, 4096)  # of an embedding table; Llama-3.1-8B's


FULL = Sizes(32, None, steps=2, batch_size=16, peer_examples=4, rows=208, new_tokens=128, repeats=2)
QUICK = Sizes(2, None, steps=1, batch_size=16, peer_examples=2, rows=32, new_tokens=32)
TINY = Sizes(1, 4, 1, 2, 1, rows=2, new_tokens=4, system_tokens=50, table_shape=(2000, 64))


class Options(NamedTuple):
    """The command line's choices. `--help` describes them. A model comes with its tokens."""

    sizes: Sizes
    model: tuple[str, str]
    small_model: tuple[str, str]
    tasks: str | None
    dtype: str | None
    peers: list[str] | None
    llama_server: str
    llama_flags: list[str]
    llama_slots: int
    tiny: bool
