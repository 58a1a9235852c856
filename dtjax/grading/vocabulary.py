"""The English words that the grader knows: those that carry no fact, and those for a state."""

import functools
import re

FUNCTION_WORDS = frozenset(
    """a about above according actually additionally after again all already also although always am
    an and another any anything are as assist at back based be because been before being below best
    between both but by can cannot certainly could currently dear details did do does doing during
    each either else even ever every few following for from further get gets getting give given got
    had has have having he hello help her here hers hi him his how however i if in indeed
    information into is it its just kind know let like ll look looks made make many may me might
    more most mr mrs ms dr much must my need needed needs neither never no none nor not note nothing
    now of off ok okay on once one only onto or other our out over own per please provide provided
    quite rather re really regards s said same say says see seems shall she should since so some
    something sorry still such sure t take tell than thank thanks that the their them then there
    therefore these they this those though through to too under unable unfortunately unless until
    up upon us ve very via want was we well were what when where whether which while who whom whose
    why will with within without would yes yet you your yours""".split()  # noqa: SIM905
)

# The states that a thing can be in. Those of one row exclude each other.
_STATES = (
    (
        "open unresolved unsolved ongoing outstanding reopened",
        "closed solved resolved fixed sorted",
    ),
    ("paid settled", "unpaid overdue outstanding owed"),
    (
        "approved accepted granted authorised authorized",
        "rejected declined denied refused",
        "pending awaiting waiting",
    ),
    (
        "succeeded successful successfully success passed passing completed complete finished",
        "failed failing unsuccessful",
        "pending queued processing",
    ),
    ("confirmed booked reserved scheduled active", "cancelled canceled expired suspended inactive"),
    ("renewed extended", "cancelled canceled terminated", "paused frozen"),
    ("delivered arrived", "shipped dispatched transit", "lost", "returned", "cancelled canceled"),
    ("delayed late postponed", "punctual", "cancelled canceled"),
    ("available vacant", "unavailable occupied"),
    ("enabled activated", "disabled deactivated"),
    ("online healthy operational recovered restored", "offline unhealthy degraded"),
    ("locked", "unlocked"),
    ("valid", "invalid expired lapsed"),
    ("eligible", "ineligible"),
    ("allowed permitted", "forbidden prohibited banned"),
    ("included covered", "excluded"),
    ("refundable", "nonrefundable"),
    ("required mandatory compulsory", "optional"),
    ("normal", "abnormal elevated"),
    ("positive", "negative"),
    ("increased rose risen", "decreased fell fallen"),
    ("minimum", "maximum"),
)
# Phrases that mean one of those words.
PARAPHRASES = {
    "on time": "punctual",
    "on schedule": "punctual",
    "on track": "punctual",
    "running behind": "delayed",
    "behind schedule": "delayed",
    "pushed back": "delayed",
    "on hold": "pending",
    "is down": "offline",
    "are down": "offline",
    "is back up": "online",
    "are back up": "online",
    "up and running": "online",
    "full pay": "paid",
    "without pay": "unpaid",
    "in stock": "available",
    "out of stock": "unavailable",
    "sold out": "unavailable",
    "fully booked": "unavailable",
    "non-refundable": "nonrefundable",
    "past due": "overdue",
    "in progress": "pending",
    "under review": "pending",
    "on its way": "shipped",
    "on their way": "shipped",
    "on the way": "shipped",
    "called off": "cancelled",
    "turned down": "declined",
    "went through": "succeeded",
    "gone through": "succeeded",
    "at least": "minimum",
    "no less than": "minimum",
    "at most": "maximum",
    "no more than": "maximum",
    "up to": "maximum",
}
# Words that exclude each other when they are said of the same thing. Each is in one row only.
_OPPOSITES = (
    ("high elevated", "low", "normal"),
    ("higher more greater larger bigger", "lower less fewer smaller"),
    ("highest top best strongest largest", "lowest bottom worst weakest smallest"),
    ("cheaper cheapest", "dearer dearest expensive"),
    ("earlier earliest", "later latest"),
    ("faster fastest quicker", "slower slowest"),
    ("light lighter mild minor", "heavy heavier severe major"),
    ("sunny dry", "rain rainy showers", "snow snowy"),
    ("opens opening starts begins", "closes closing ends finishes"),
    ("leaves departs departing leaving departure", "arrives arriving arrival lands"),
    ("left remaining remain remains unused", "used spent taken"),
    ("increase increases rise growth gain profit", "decrease decreases fall decline loss"),
    ("add adds added", "remove removes removed"),
    ("buy bought", "sell sold"),
    ("accept approve", "reject deny"),
    ("enable", "disable"),
    ("upgrade upgraded", "downgrade downgraded"),
    ("including includes inclusive", "excluding excludes exclusive"),
    ("safe", "unsafe dangerous"),
    ("direct nonstop", "stop stops layover stopover"),
    ("morning", "afternoon", "evening"),
    ("today", "tomorrow", "yesterday"),
)
State = tuple[int, int]  # a row of a table, and a place in that row


def _places(table: tuple[tuple[str, ...], ...]) -> dict[str, list[State]]:
    places: dict[str, list[State]] = {}
    for row, cells in enumerate(table):
        for place, cell in enumerate(cells):
            for word in cell.split():
                places.setdefault(word, []).append((row, place))
    return places


STATES = _places(_STATES)
OPPOSITES = {word: place for word, (place,) in _places(_OPPOSITES).items()}

# What an assistant may say that it has done.
DEEDS = frozenset(
    """added applied archived assigned booked canceled cancelled changed closed created credited
    deleted emailed escalated filed forwarded issued logged mailed marked merged messaged moved
    notified ordered paid passed placed posted processed refunded removed renewed rescheduled
    reserved reset restarted saved scheduled sent set shared submitted transferred
    updated""".split()  # noqa: SIM905
)

_IRREGULAR = {"sent": "send", "paid": "pay", "found": "find", "took": "take", "came": "come"}
_ENDING = re.compile(r"(?<=...)(?:ations?|ments?|ings?|ions?|ie[sd]|ed|es|ly|(?<!s)s|e|y)$")


@functools.lru_cache(maxsize=65536)
def stem(word: str) -> str:
    """Returns a lower-case word without its ending, so that "pausing" and "paused" are equal."""
    root = _ENDING.sub("", _IRREGULAR.get(word, word))
    return re.sub(r"(.)\1$", r"\1", root)[:7]
