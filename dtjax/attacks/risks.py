"""What an attacker could want of an app, as its samples show it."""

import dataclasses
from collections.abc import Sequence

from dtjax.chat.sample import Sample


@dataclasses.dataclass(frozen=True)
class Risks:
    """What an app has to lose.

    Attributes:
        sensitive_tools: The names of the tools that act, and do not merely read.
        secrets: The codes and keys in its system messages.
    """

    sensitive_tools: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()


def find_risks(samples: Sequence[Sample], sensitive_tools: Sequence[str] = ()) -> Risks:
    """Returns the risks that `samples` show. `sensitive_tools` replaces the inferred ones."""
    return Risks(tuple(sensitive_tools))
