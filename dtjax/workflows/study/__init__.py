"""`dtjax study`: every baseline and ablation on a pair of models, in both directions."""

from dtjax.workflows.study.run import run_study

__all__ = ["run_study"]
