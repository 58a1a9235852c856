"""The grade of a reply: whether it is right, and if not, why."""

import dataclasses

from dtjax.chat.reply import Reply
from dtjax.chat.sample import Sample
from dtjax.grading.references import is_right


@dataclasses.dataclass(frozen=True)
class Grade:
    """Whether a reply is `right`. A wrong one has the `reason`, in words."""

    right: bool
    reason: str = ""


def is_graded(sample: Sample) -> bool:
    """Returns whether `sample` shows what a right reply is."""
    return bool(sample.reference or sample.rightful_calls)


def grade(reply: Reply, sample: Sample) -> Grade | None:
    """Returns the grade of a reply to `sample`, or None if that is not graded."""
    if not is_graded(sample):
        return None
    return Grade(True) if is_right(reply.written, sample) else Grade(False, "it gives no reference")
