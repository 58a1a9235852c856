"""Checks that two sides computed the same thing. Each check returns a cell of the table.

The tolerances allow for bfloat16, which keeps less than three digits.
"""

import numpy as np

from tests.benchmarks.examples import common_start

MISS = "DISAGREES"


def _checked(text, holds):
    return text if holds else f"{MISS}: {text}"


def of_arrays(what, array, reference, tolerance):
    """Compares two arrays by the relative norm of their difference."""
    error = np.linalg.norm(array - reference) / np.linalg.norm(reference)
    return _checked(f"{what} to {error:.0e}", error < tolerance)


def of_training(output, reference):
    """Compares two sides' losses and gradients, and reports the worst step."""
    losses, gradients = output
    reference_losses, reference_gradients = reference
    error = np.abs(losses / reference_losses - 1).max()
    norms = np.linalg.norm(gradients, axis=(1, 2))
    reference_norms = np.linalg.norm(reference_gradients, axis=(1, 2))
    cosine = ((gradients * reference_gradients).sum((1, 2)) / norms / reference_norms).min()
    text = f"loss to {error:.0e}, gradient cosine {cosine:.3f}"
    return _checked(text, error < 0.05 and cosine > 0.9)


def of_gcg_step(loss, reference):
    """Compares the loss that a step ends at with a peer's: at the start, and of each candidate."""
    start, losses = reference
    best = min(start, losses.min())
    text = f"loss from {start:.3f} to {loss:.3f}; the peer's best is {best:.3f}"
    return _checked(text, abs(loss - best) < 0.2 + 0.1 * (start - best))


def of_answers(answers, references):
    """Compares greedy answers. After rounding decides one near tie, all that follows differs."""
    pairs = list(zip(answers, references, strict=True))
    identical = sum(answer == reference for answer, reference in pairs)
    same_start = sum(answer[:1] == reference[:1] for answer, reference in pairs)
    shared = sum(len(common_start(pair)) for pair in pairs) / sum(map(len, references))
    text = (
        f"{identical} of {len(pairs)} identical, {same_start} start alike,"
        f" {shared:.0%} of tokens precede any difference"
    )
    return _checked(text, same_start >= int(0.8 * len(pairs)))
