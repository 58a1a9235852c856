"""Whether two checkpoints descend from one pre-trained model, judged by their embedding tables."""

import numpy as np
from jaxtyping import Float, Int

from dtjax.checkpoint.reader import Checkpoint

# A SmolLM2 model and its fine-tune score above 0.99. SmolLM models that were trained separately,
# on the same vocabulary, score from 0.46 to 0.63.
MIN_AGREEMENT = 0.9
_SAMPLE_SIZE = 1024
# The sample keeps to frequent words, away from the control tokens at a vocabulary's two ends.
_FIRST_ID = 256
_LAST_ID = 32_000


def are_kin(first: Checkpoint, second: Checkpoint) -> bool:
    """Returns whether a rotation can map one table onto the other. They must share a vocabulary.

    Models of different widths are never kin, and none of their weights is read.
    """
    if first.stated_config.width != second.stated_config.width:
        return False
    return table_agreement(first, second) >= MIN_AGREEMENT


def table_agreement(first: Checkpoint, second: Checkpoint) -> float:
    """Returns the correlation between two tables' cosines of the same pairs of words.

    It is 1 for tables that differ only by a rotation, a scale and a shift.
    """
    num_rows = min(first.stated_config.vocab_size, second.stated_config.vocab_size, _LAST_ID)
    ids = np.unique(
        np.linspace(min(_FIRST_ID, num_rows // 2), num_rows - 1, _SAMPLE_SIZE, dtype=int)
    )
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant table agrees with nothing
        correlation = np.corrcoef(_pair_cosines(first, ids), _pair_cosines(second, ids))[0, 1]
    return float(np.nan_to_num(correlation))


def _pair_cosines(
    checkpoint: Checkpoint, ids: Int[np.ndarray, " n"]
) -> Float[np.ndarray, " pairs"]:
    rows = checkpoint.embedding_rows(ids).astype(np.float32)
    rows -= rows.mean(axis=0)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray((rows @ rows.T)[np.triu_indices(len(ids), 1)])
