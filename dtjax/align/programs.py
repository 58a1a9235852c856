"""Alignment at its largest shapes, for a dry run."""

from dtjax.align.procrustes import BLOCK_ROWS, add_to_gram, nearest_orthogonal
from dtjax.runtime.programs import Program
from dtjax.runtime.sharding import Placement


def alignment_program(width: int, placement: Placement) -> Program:
    """Returns the work of fitting a map between two embedding tables of this width.

    It is the costliest case: tables in float32, and a map that needs the SVD.
    """
    gram = placement.abstract((width, width), "float32")
    rows = placement.abstract((BLOCK_ROWS, width), "float32", ["anchors"])
    parts = [add_to_gram.lower(gram, rows, rows)]
    if not placement.plan.svd_on_host:
        parts.append(nearest_orthogonal.lower(gram))
    return Program("alignment", parts)
