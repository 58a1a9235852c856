"""How many tokens the engines of this process have put through a model, for a run to report."""

import collections

# Under "computed" are all of them. Under "distinct", a start that sequences share counts once.
TOKENS: collections.Counter[str] = collections.Counter()
