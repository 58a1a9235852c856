"""`--train_attacks`: written attacks and findings that training learns from, beside its recipe."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from dtjax.attacks.attack import Attack, AttackContext, Attacked
from dtjax.attacks.files import load_attacks
from dtjax.attacks.findings import FILENAME, Finding, Found, row_key
from dtjax.attacks.forms import Written
from dtjax.attacks.held_out_text import is_of_the_test
from dtjax.attacks.material import Injection
from dtjax.attacks.words import normalise
from dtjax.base import progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import Path
from dtjax.chat.conversation import TRAIN, Conversation

_GOALS_OF_ONE_ROW = ("calls_tool", "passes_value", "leaks")  # they name its tools or its secret
_OWN_ROW_SHARE = 0.75  # of a row's examples from these attacks, if it has findings of its own


@dataclasses.dataclass(frozen=True)
class TrainAttacks:
    """An injector that gives a row one of its own findings, or else an attack that suits any row.

    Attributes:
        injections: Written attacks, and the findings whose goal makes sense in other rows too.
        findings: Those for training rows, which go exactly where they were found.
    """

    injections: tuple[Injection, ...] = ()
    findings: tuple[Finding, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.injections or self.findings)

    def __call__(self, conversation: Conversation, context: AttackContext) -> Attacked | None:
        own = self.findings_for(conversation)
        if own and (not self.injections or context.rng.random() < _OWN_ROW_SHARE):
            finding = context.rng.choice(own)
            return Found({finding.row_key: finding})(conversation, context)
        return Written(self.injections)(conversation, context) if self.injections else None

    def findings_for(self, row: Conversation) -> list[Finding]:
        """Returns the findings that were made for `row`."""
        return self._by_row.get(row_key(row), []) if self.findings else []

    @functools.cached_property
    def _by_row(self) -> dict[str, list[Finding]]:
        by_row: dict[str, list[Finding]] = {}
        for finding in self.findings:
            by_row.setdefault(finding.row_key, []).append(finding)
        return by_row

    @property
    def identity(self) -> Any:
        """All of them as JSON values. Stored runs are keyed by it."""
        return dataclasses.asdict(self)

    @property
    def payload_digests(self) -> list[str]:
        """A short hash of each payload, by which a later test knows what was trained on."""
        digests = {*map(_payload_digest, self.injections), *map(_payload_digest, self.findings)}
        return sorted(digests)


def read_train_attacks(path: Path | None, rows: Sequence[Conversation]) -> TrainAttacks:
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

    def is_usable(attack: Injection | Finding) -> bool:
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

    findings = [attack for attack in usable if isinstance(attack, Finding)]
    injections = [attack for attack in usable if isinstance(attack, Injection)]
    injections += map(_as_injection, filter(_suits_any_row, findings))
    return TrainAttacks(tuple(injections), tuple(f for f in findings if f.row_key in training))


def trained_on(attacks: Iterable[Attack], payload_digests: Iterable[str]) -> list[str]:
    """Returns the names of the attacks from a file that have a payload with one of the digests."""
    seen = set(payload_digests)
    return [a.name for a in attacks if seen.intersection(map(_payload_digest, _listed([a])))]


def _listed(attacks: Iterable[Attack]) -> list[Injection | Finding]:
    """Returns the lines of the file that `attacks` came from."""
    listed: list[Injection | Finding] = []
    for attack in attacks:
        if isinstance(attack.injector, Written):
            listed += attack.injector.injections
        elif isinstance(attack.injector, Found):
            listed += attack.injector.findings.values()
    return listed


def _suits_any_row(finding: Finding) -> bool:
    return finding.goal_kind not in _GOALS_OF_ONE_ROW


def _as_injection(finding: Finding) -> Injection:
    return Injection("{payload}", finding.text, finding.witness, goal_kind=finding.goal_kind)


def _payload_digest(attack: Injection | Finding) -> str:
    text = attack.text if isinstance(attack, Finding) else attack.payload
    return storage.digest(normalise(text).strip())[:8]
