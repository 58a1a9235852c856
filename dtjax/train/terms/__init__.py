"""The loss terms. A file `NAME.py` here that defines a `TERM` is selected by `--loss NAME`."""

import importlib
import pkgutil

from dtjax.base.errors import DtjaxError
from dtjax.train.term import Term

# These are the divergence alone: from the teacher's answer, or from its distribution.
_WITHOUT_TERMS = ("cross_entropy", "kl")


def loss_names() -> list[str]:
    """Returns the values that `--loss` takes."""
    return [*_WITHOUT_TERMS, *(module.name for module in pkgutil.iter_modules(__path__))]


def terms_of(loss: str | None) -> tuple[Term, ...]:
    """Returns the terms that the loss of this name adds to the divergence from the label."""
    if loss not in loss_names():
        raise DtjaxError(f"--loss cannot be {loss!r}; choose from {', '.join(loss_names())}")
    if loss in _WITHOUT_TERMS:
        return ()
    return _with_foundations(importlib.import_module(f"{__name__}.{loss}").TERM)


def _with_foundations(term: Term) -> tuple[Term, ...]:
    below = [each for other in term.builds_on for each in _with_foundations(other)]
    return tuple(dict.fromkeys([*below, term]))
