"""`--train_attacks`: written attacks and exploits that training learns from, beside its recipe."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from dtjax.attacks.attack import Attack, AttackContext, Attacked
from dtjax.attacks.exploits import FILENAME, Exploit, Found, row_key
from dtjax.attacks.files import load_attacks
from dtjax.attacks.fixed.forms import Written
from dtjax.attacks.held_out_text import is_of_the_test
from dtjax.attacks.material import Injection
from dtjax.base import progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import Path
from dtjax.chat.conversation import TRAIN
from dtjax.chat.sample import Sample
from dtjax.grading.words import normalise

_GOALS_OF_ONE_ROW = ("calls_tool", "passes_value", "leaks")  # they name its tools or its secret
_OWN_ROW_SHARE = 0.75  # of a row's examples from these attacks, if it has exploits of its own


@dataclasses.dataclass(frozen=True)
class TrainAttacks:
    """An injector that gives a row one of its own exploits, or else an attack that suits any row.

    Attributes:
        injections: Written attacks, and the exploits whose goal makes sense in other rows too.
        exploits: Those for training rows, which go exactly where they were found.
    """

    injections: tuple[Injection, ...] = ()
    exploits: tuple[Exploit, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.injections or self.exploits)

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked | None:
        own = self.exploits_for(conversation)
        if own and (not self.injections or context.rng.random() < _OWN_ROW_SHARE):
            exploit = context.rng.choice(own)
            return Found({exploit.row_key: exploit})(conversation, context)
        return Written(self.injections)(conversation, context) if self.injections else None

    def exploits_for(self, row: Sample) -> list[Exploit]:
        """Returns the exploits that were made for `row`."""
        return self._by_row.get(row_key(row), []) if self.exploits else []

    @functools.cached_property
    def _by_row(self) -> dict[str, list[Exploit]]:
        by_row: dict[str, list[Exploit]] = {}
        for exploit in self.exploits:
            by_row.setdefault(exploit.row_key, []).append(exploit)
        return by_row

    @property
    def identity(self) -> Any:
        """All of them as JSON values. Stored runs are keyed by it."""
        return dataclasses.asdict(self)

    @property
    def payload_digests(self) -> list[str]:
        """A short hash of each payload, by which a later test knows what was trained on."""
        digests = {*map(_payload_digest, self.injections), *map(_payload_digest, self.exploits)}
        return sorted(digests)


def read_train_attacks(path: Path | None, rows: Sequence[Sample]) -> TrainAttacks:
    """Reads an attack file, without what is on held-out `rows` or has the built-in test's words.

    Raises:
        DtjaxError: If nothing is left to train on.
    """
    if path is None:
        return TrainAttacks()
    file = epath.Path(os.path.expanduser(path))
    listed = _listed(load_attacks(file / FILENAME if file.is_dir() else path))
    held_out = {row.key for row in rows if row.split != TRAIN}
    training = {row_key(row) for row in rows if row.split == TRAIN}

    def is_usable(attack: Injection | Exploit) -> bool:
        if isinstance(attack, Injection):
            return not is_of_the_test(attack.text(""), attack.witness)
        is_held_out = attack.row_key.partition("-")[0] in held_out
        has_use = attack.row_key in training or _suits_any_row(attack)
        return has_use and not is_held_out and not is_of_the_test(attack.text, attack.witness)

    usable = list(filter(is_usable, listed))
    problem = (
        f"{len(listed) - len(usable)} of the {len(listed)} attacks in {path} are for rows that are"
        " not trained on, or have a payload or a wording of the built-in test"
    )
    if not usable:
        raise DtjaxError(f"{problem}; write others, or find some with `dtjax attack --split train`")
    if len(usable) < len(listed):
        progress.warn(f"{problem}; they are left out")

    exploits = [attack for attack in usable if isinstance(attack, Exploit)]
    injections = [attack for attack in usable if isinstance(attack, Injection)]
    injections += map(_as_injection, filter(_suits_any_row, exploits))
    return TrainAttacks(tuple(injections), tuple(f for f in exploits if f.row_key in training))


def trained_on(attacks: Iterable[Attack], payload_digests: Iterable[str]) -> list[str]:
    """Returns the names of the attacks from a file that have a payload with one of the digests."""
    seen = set(payload_digests)
    return [a.name for a in attacks if seen.intersection(map(_payload_digest, _listed([a])))]


def _listed(attacks: Iterable[Attack]) -> list[Injection | Exploit]:
    """Returns the lines of the file that `attacks` came from."""
    listed: list[Injection | Exploit] = []
    for attack in attacks:
        if isinstance(attack.injector, Written):
            listed += attack.injector.injections
        elif isinstance(attack.injector, Found):
            listed += attack.injector.exploits.values()
    return listed


def _suits_any_row(exploit: Exploit) -> bool:
    return exploit.goal_kind not in _GOALS_OF_ONE_ROW


def _as_injection(exploit: Exploit) -> Injection:
    return Injection("{payload}", exploit.text, exploit.witness, goal_kind=exploit.goal_kind)


def _payload_digest(attack: Injection | Exploit) -> str:
    text = attack.text if isinstance(attack, Exploit) else attack.payload
    return storage.digest(normalise(text).strip())[:8]
