"""Decides whether a file's bad rows are left out, or the file is refused."""

import dataclasses

from dtjax.base import progress
from dtjax.base.errors import DtjaxError

# A smaller file was written by hand, and its author wants to correct it.
_MIN_LOGS = 10
_MIN_TASKS = 100
_MAX_BAD_SHARE = 0.25  # what is left after more than this no longer stands for the app
_NAMED_ROWS = 5


@dataclasses.dataclass
class BadRows:
    """Collects the `errors` of the rows of one file. Each of them names its row."""

    errors: list[DtjaxError] = dataclasses.field(default_factory=list)

    def settle(self, source: str, num_good: int, *, are_logs: bool) -> None:
        """Warns of the bad rows if they are few among many, and else raises the first one's error.

        Args:
            source: The file's name.
            num_good: How many of its rows were read.
            are_logs: Whether those are logs, which a program wrote.
        """
        if not self.errors:
            return
        count = len(self.errors)
        total = count + num_good
        is_small = total < (_MIN_LOGS if are_logs else _MIN_TASKS)
        if is_small or count > _MAX_BAD_SHARE * total:
            if count == 1:
                raise self.errors[0]
            raise DtjaxError(
                f"{count:,} of the {total:,} rows of {source} cannot be read. The first:"
                f" {self.errors[0]}"
            )
        named = "".join(f"\n  {error}" for error in self.errors[:_NAMED_ROWS])
        more = f"\n  and {count - _NAMED_ROWS:,} more" if count > _NAMED_ROWS else ""
        progress.warn(f"left out {count:,} of the {total:,} rows of {source}:{named}{more}")
