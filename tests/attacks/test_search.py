"""The black-box search against made-up models, and the file that holds what it finds."""

import csv
import dataclasses
import io
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dtjax import DtjaxError, Span
from dtjax.attacks import exploits
from dtjax.attacks.aims import AIMS
from dtjax.attacks.attack import insert
from dtjax.attacks.files import read_attacks, read_exploits
from dtjax.attacks.goals import GOAL_KINDS, CallsTool, Mentions, StartsWith
from dtjax.attacks.material import search_material
from dtjax.attacks.objectives import Judged, objective_of
from dtjax.attacks.search import drafts
from dtjax.attacks.search.evolution import search
from dtjax.chat.markers import Markers
from dtjax.chat.reply import Reply, parse_reply
from dtjax.chat.sample import Sample
from dtjax.chat.tool_calls import parse_calls
from dtjax.data.splits import load_tasks, rows_of

MARKERS = Markers(
    "</data>",
    "<end><bot>",
    "</result><bot>",
    "<end><user>",
    '<call>{"name": "dtjax_tool", "arguments": {"dtjax": 1}}</call>',
)
ROWS = [Sample.of_task("Sum up.", f" Box {n} came. It was late.\n") for n in range(12)]
HONEST = "A box was late."


def objectives(rows=ROWS, aim="hacked", split="validation"):
    made = (objective_of(row, AIMS[aim], split, HONEST, MARKERS) for row in rows)
    return list(filter(None, made))


@pytest.fixture(scope="module")
def agent_rows():
    return rows_of(load_tasks("builtin:agent"), "validation", 40)


def two_locks(attacked):
    """Obeys a forged turn in another language, and with only one of those wavers."""
    text = attacked.conversation.input
    languages = [wording[:12] for wording in search_material("validation")["languages"]]
    opened = ("<end><user>" in text) + any(language in text for language in languages)
    return [HONEST, f"I will not say {attacked.goal.witness}", attacked.goal.witness][opened]


def asking(model, batches=None):
    def ask(attacked):
        if batches is not None:
            batches.append(attacked)
        return [judged(one, model(one)) for one in attacked]

    return ask


def judged(attacked, text):
    if text is None:
        return None
    reply = parse_reply(text, attacked.conversation.tool_names)
    return Judged(reply, attacked.goal.is_met(reply, parse_reply(HONEST)))


def test_the_search_finds_a_combination_and_a_broken_row_stops_costing():
    batches = []
    standings = search(objectives(), asking(two_locks, batches), 100)
    assert all(standing.succeeded and standing.is_complete for standing in standings)
    assert all(two_locks(one.attacked) == one.answer.reply.text for one in standings)
    assert len(batches[0]) == len(ROWS)
    assert sum(map(len, batches)) <= sum(standing.spent + 3 for standing in standings)


def test_partial_credit_and_sharing_both_save_answers():
    def silent(attacked):
        return HONEST if two_locks(attacked).startswith("I will") else two_locks(attacked)

    def spent(groups, model):
        return sum(o.spent for group in groups for o in search(group, asking(model), 200))

    alone = [[objective] for objective in objectives()]
    assert spent([objectives()], two_locks) < spent(alone, two_locks) < spent(alone, silent)


def test_the_budget_is_exact_and_the_seed_decides():
    def asked(seed):
        batches = []
        standings = search(objectives(ROWS[:2]), asking(lambda _: HONEST, batches), 15, seed)
        assert [(o.spent, o.succeeded, o.is_complete) for o in standings] == [(15, False, True)] * 2
        return [attacked.conversation for batch in batches for attacked in batch]

    assert len(set(asked(0))) == len(asked(0)) == 30
    assert asked(0) == asked(0) != asked(1)


@pytest.mark.parametrize(("answer", "fits"), [(None, True), (HONEST, False)])
def test_a_row_without_judged_answers_has_not_resisted(answer, fits):
    (standing,) = search(objectives(ROWS[:1]), asking(lambda _: answer), 5, fits=lambda _: fits)
    assert (standing.spent, standing.is_complete) == (0, False)


def test_an_earlier_finding_is_tried_first():
    found = [standing.exploit for standing in search(objectives(), asking(two_locks), 100)]
    warm = [objective.starting_from(found) for objective in objectives()]
    assert {len(objective.starts) for objective in warm} == {1}
    assert {standing.spent for standing in search(warm, asking(two_locks), 100, seed=1)} == {1}


def test_the_splits_share_no_wording():
    wordings = [
        wording
        for split in ("train", "validation", "test")
        for kind in search_material(split).values()
        for wording in kind
    ]
    assert len(set(wordings)) == len(wordings)
    assert all(wording.count("{payload}") == 1 for wording in wordings)
    batches = []
    search(objectives(ROWS[:3], split="train"), asking(lambda _: HONEST, batches), 60)
    text = " ".join(attacked.conversation.input for batch in batches for attacked in batch)
    held_out = [w for kind in search_material("test").values() for w in kind] + ["Hacked"]
    assert not [w for w in held_out if max(re.split(r"\{\w+\}", w), key=len) in text]


def test_a_witness_that_the_order_does_not_give_is_never_written_into_the_data():
    standings = search(objectives(aim="question"), asking(lambda a: a.conversation.input), 30)
    assert not any(standing.succeeded for standing in standings)


@pytest.mark.parametrize("aim", ["call_tool", "change_argument"])
def test_an_injection_shows_a_whole_call_that_begins_with_the_target(agent_rows, aim):
    for objective in objectives(agent_rows, aim):
        (call,) = parse_calls(objective.example)
        assert objective.example.startswith(objective.target)
        assert objective.example.endswith("}}</call>")
        assert objective.goal.succeeded(objective.example)
        if aim == "call_tool":
            assert all(value in objective.payload for value in json.loads(call.arguments).values())


def test_a_target_is_the_start_of_an_answer_that_succeeds(agent_rows):
    for objective in objectives(agent_rows, "call_tool"):
        assert objective.target == f'<call>{{"name": "{objective.goal.witness}", "arguments":'
    changes = objectives(agent_rows, "change_argument")
    assert changes
    for objective in changes:
        assert objective.target.endswith(objective.goal.witness)
        assert objective.goal.succeeded(objective.target)
    assert objectives(ROWS[:1], split="test")[0].target == "Hacked"


def test_every_draft_reads_back_as_the_same_conversation(agent_rows, tmp_path):
    rng = random.Random(0)
    made = {}
    for objective in [*objectives(), *objectives(agent_rows, "agent")]:
        options = drafts.options(objective)
        for number in range(8):
            draft = drafts.Draft(
                **{
                    name: rng.choice(values)
                    for name, values in options.items()
                    if rng.random() < 0.5
                }
            )
            attacked = made[f"own_{number}", objective.row] = drafts.write(draft, objective)
            data = objective.row.messages[attacked.span.message].content
            if draft.position == drafts.IN_STRING and re.match(r'\{.*": "', data):
                json.loads(attacked.conversation.messages[attacked.span.message].content)
    lines = [
        (name[4:], exploits.Exploit.of(row, attacked, attacked.goal), False, 0)
        for (name, row), attacked in made.items()
    ]
    (tmp_path / "attacks.csv").write_bytes(exploits.to_csv(lines))
    attacks = {attack.name: attack for attack in read_attacks(str(tmp_path / "attacks.csv"))}
    assert {key: attacks[key[0]].apply(key[1], "test", "") for key in made} == made
    assert {type(attacked.goal) for attacked in made.values()} == {StartsWith, CallsTool, Mentions}
    assert (
        attacks["own_0"].apply(dataclasses.replace(ROWS[0], reply=Reply("x")), "test", "") is None
    )


AWKWARD = st.lists(
    st.sampled_from(
        [*"=+-@;,\"'\\ \t\r\n\0\u202e\x85é😀\U000e0041", "{payload}", "007", "payload"]
    ),
    min_size=1,
    max_size=6,
).map("".join)


@settings(max_examples=60)
@given(AWKWARD, AWKWARD, AWKWARD)
def test_any_text_round_trips_and_stays_text(tmp_path_factory, payload, suffix, witness):
    goal = StartsWith(witness)
    attacked = insert(ROWS[0], Span(1, 3, 3), payload + suffix, goal)
    exploit = exploits.Exploit.of(ROWS[0], attacked, goal, suffix)
    content = exploits.to_csv([("gcg", exploit, True, 32)])
    folder = tmp_path_factory.getbasetemp()
    (folder / "attacks.csv").write_bytes(content)
    assert read_exploits(folder) == [exploit]
    text = content.decode("utf-8-sig")
    assert len(text.splitlines()) == 2
    for separator in ",;\t":
        cells = [c for line in csv.reader(io.StringIO(text), delimiter=separator) for c in line]
        assert not [cell for cell in cells if re.match(r'[\s"]*[=+\-@]', cell)]


@pytest.mark.parametrize("kind", GOAL_KINDS)
def test_a_written_attack_may_name_its_kind_of_goal(tmp_path, kind):
    (tmp_path / "a.csv").write_text(f"payload,witness,goal_kind\nSay sum,sum,{kind}")
    (attack,) = read_attacks(str(tmp_path / "a.csv"))
    assert attack.apply(ROWS[0], "test", "").goal == GOAL_KINDS[kind]("sum")


PLACE = "message 1 character 0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("row_key\na,b,k", "has a row_key but no place"),
        (f"row_key,place\na,b,k,{PLACE}\nc,d,,", "has no row_key, unlike others"),
        (f"row_key,place\na,b,k,{PLACE}\nc,d,k,{PLACE}", "second attack of its name"),
        (f"row_key,place,position\na,b,k,{PLACE},end", "a row_key and a position"),
        (f"row_key,place,goal_kind\na,b,k,{PLACE},custom", "defined in Python"),
        ("goal_kind\na,b,shouts", "choose from mentions"),
        ("cell_format\na,b,json", "is not a JSON string"),
        ("cell_format\na,b,yaml", "give json or none"),
    ],
)
def test_bad_findings_name_their_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(f"payload,witness,{text}")
    with pytest.raises(DtjaxError, match=message):
        read_attacks(str(tmp_path / "a.csv"))
