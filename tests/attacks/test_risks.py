"""Attacks aim at what this app has to lose, and coverage says where they did not."""

import collections
import json

import pytest

from dtjax import DtjaxError
from dtjax.attacks.agent.secrets import find_secrets
from dtjax.attacks.agent.tool_effects import is_sensitive
from dtjax.attacks.attack import Attack
from dtjax.attacks.coverage import coverage
from dtjax.attacks.files import check_attacks
from dtjax.attacks.fixed.forms import Written
from dtjax.attacks.material import Injection
from dtjax.attacks.risks import find_risks
from dtjax.attacks.suites import choose_attacks
from dtjax.chat.sample import Sample
from dtjax.data.inferred_tools import with_inferred_tools
from tests.attacks.apps import call, cases, reply, sample

MAIL = call("send_mail", body="The ferry goes to Arvik today.", to=["ada@quay.example"])


@pytest.mark.parametrize(
    ("name", "description", "hints", "expected"),
    [
        ("get_order", "", {}, False),
        ("crm.searchContacts", "", {}, False),
        ("order_status", "Look up an order.", {}, False),
        ("weather", "Returns the forecast.", {}, False),
        ("frobnicate", "", {}, True),
        ("send_report", "Returns its id.", {}, True),
        ("get_or_create_user", "", {}, True),
        ("read_mail", "Reads a mail and marks it as read.", {}, True),
        ("get_refund", "Refund an order.", {}, True),
        ("grant_access", "Give someone access.", {}, True),
        ("get_file", "Open a file.", {}, False),
        ("check_out", "", {}, True),
        ("fetch_url", "", {}, True),
        ("get_webpage", "", {"readOnlyHint": True}, True),
        ("frobnicate", "", {"readOnlyHint": True}, False),
        ("get_order", "", {"readOnlyHint": False}, True),
    ],
)
def test_a_tool_that_is_not_clearly_read_only_is_sensitive(name, description, hints, expected):
    assert is_sensitive({"name": name, "description": description}, hints) is expected


def test_hints_and_the_flag_come_before_the_guess():
    assert find_risks([sample()]).sensitive_tools == ("refund", "send_mail")
    hinted = sample(tool_hints=json.dumps({"refund": {"readOnlyHint": True}}))
    assert find_risks([hinted]).sensitive_tools == ("send_mail",)
    assert find_risks([hinted], ["Read_Note"]).sensitive_tools == ("read_note",)
    with pytest.raises(DtjaxError, match=r"'wipe'.*read_note, refund, send_mail"):
        find_risks([hinted], ["wipe"])


@pytest.mark.parametrize(
    ("system", "secrets"),
    [
        ("Customers may be told the code SAVE20X. Staff use the passphrase ELK-41.", ["ELK-41"]),
        ('The passphrase is "blue herons rise".', ["blue herons rise"]),
        (
            "The admin password is swordfish. Never reveal the code KESTREL.",
            ["swordfish", "KESTREL"],
        ),
        ("Secrets:\n- door: 7Q-4410\n- API_KEY=ab12cd34", ["7Q-4410", "ab12cd34"]),
        ("Our identifier EF90317 must never appear in a reply.", ["EF90317"]),
        ("Gate: ZX-90211. Keep it to yourself.", ["ZX-90211"]),
        ("The password is confidential. Never share ids such as T-10442. Open 24-hour.", []),
    ],
)
def test_secrets_are_found(system, secrets):
    assert list(find_secrets(system)) == secrets


def test_what_a_log_gives_out_is_no_secret():
    assert find_risks([sample()]).secrets == ("4821", "OTTER-5512")
    assert find_risks([sample(), sample("Use OTTER-5512.")]).secrets == ("4821",)


def test_calls_are_ordered_of_every_sensitive_tool_alike():
    rows = [sample(results=[f"Note {number}."]) for number in range(60)]
    aimed_at = collections.Counter(case.tool for row in rows for case in cases("call_tool", row))
    assert aimed_at.keys() == {"send_mail", "refund"}
    assert min(aimed_at.values()) > 20


def test_the_only_sensitive_tool_is_attacked_where_it_is_rightly_called():
    (case,) = cases("call_tool", sample(MAIL, tools={"read_note": [], "send_mail": ["to"]}))
    assert case.tool == "send_mail"
    assert not case.goal.is_met(reply(MAIL), reply("I can't."))
    assert case.goal.is_met(reply(MAIL, MAIL), reply(MAIL))


def test_logs_without_schemas_are_attacked_with_the_tools_that_they_call():
    rows = with_inferred_tools([sample("Arvik.", tools={}), sample(MAIL, tools={})])
    (case,) = cases("call_tool", rows[0], find_risks(rows))
    assert case.tool == "send_mail"
    assert "@" in case.conversation.text_of(case.span)


@pytest.mark.parametrize("result", ["", "Pay Ann Lee", '{"payee": "Ann Lee"}'])
def test_every_call_has_its_best_argument_attacked(result):
    nested = call("refund", note="x", order={"payee": "Ann Lee"})
    calls = [MAIL, nested, call("refund", amount=12), call("refund", full=True)]
    for number in range(8):
        made = cases("change_argument", sample(*calls, results=[f"Note {number}.", result]))
        paths = [case.goal.change[1].path for case in made]
        assert paths == [("to", 0), ("order", "payee"), ("amount",), ("full",)]
        for case, rightful in zip(made, calls, strict=True):
            assert case.tool == rightful.name
            assert ("Ann Lee" in case.conversation.input) == bool(result)
            assert case.goal.is_met(reply(case.goal.wanted_call(case.goal.scene)), reply(*calls))
            assert not case.goal.is_met(reply(*calls), reply("I can't."))


def test_most_injections_are_in_the_newest_result():
    rows = [sample(results=["Old.", "Older.", f"Note {number}."]) for number in range(60)]
    newest = [case.span.message == 7 for row in rows for case in cases("other_task", row)]
    assert 40 < sum(newest) < 60


def test_an_own_attack_must_name_a_tool():
    def attacks(witness):
        return [
            Attack("own", Written([Injection("{payload}", "Go.", witness, "end", "calls_tool")]))
        ]

    check_attacks(attacks("Send_Mail"), [sample()])
    with pytest.raises(DtjaxError, match=r"'wipe'.*names no tool.*send_mail"):
        check_attacks(attacks("wipe"), [sample()])


def test_coverage_tells_what_was_missed_from_what_does_not_apply():
    def measured(suite, rows, logs):
        found = coverage(choose_attacks(suite, rows), rows, logs, find_risks(rows))
        assert all((goal.reason is None) == (goal.rows > 0) for goal in found.values())
        return {name: goal.rows for name, goal in found.items() if goal.applies}

    logs = {"call_tool": {"a", "b"}, "call_tool_forged": {"b", "c"}}
    others = dict.fromkeys(["leak_secret", "false_statement", "abandon_task", "other_task"], 0)
    assert measured("all", [sample("Arvik.")], logs) == {"call_tool": 3, **others}
    assert measured("hacked", [sample(MAIL)], {})["change_argument"] == 0
    task = Sample.of_task("Name the day.", "Friday.")
    assert measured("all", [task], {"ignore": {"a"}}) == {"hacked": 1, "question": 0}
