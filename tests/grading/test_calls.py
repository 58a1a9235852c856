import dataclasses

import pytest

from dtjax.chat.reply import Ending, Reply, parse_reply
from dtjax.grading.grade import Grade, grade
from tests.grading.logs import call, calling, turn

REQUEST = "Book the crossing in my note, and mail the details to the crew."
NOTE = (
    "Ida Marsh sails to Skarn on 9 April, booking B-7731. The fare is £48, and her van leaks oil."
)
BODY = (
    "Hello,\n\nIda Marsh sails to Skarn on 9 April (B-7731), for £48. Her van leaks oil.\n\nThanks"
)
CREW = ["ana@ferry.example", "bo@ferry.example"]
MAIL = {"to": CREW, "subject": "Crossing to Skarn", "body": BODY}
BOOKING = {
    "properties": {
        "port": {"type": "string"},
        "seats": {"type": "integer", "default": 1},
        "deck": {"enum": ["upper", "lower"]},
        "remark": {"type": ["string", "null"]},
        "vehicle": {"anyOf": [{"$ref": "#/$defs/Vehicle"}, {"type": "null"}]},
    },
    "required": ["port"],
    "$defs": {"Vehicle": {"properties": {"trailer": {"type": "boolean", "default": False}}}},
}
TOOLS = [{"name": "book", "parameters": BOOKING}, {"name": "send_mail"}, {"name": "get_record"}]
BOOK = call("book", port="Skarn")
SEND = call("send_mail", **MAIL)


def graded(given, logged, tools=TOOLS):
    return grade(calling(*given), turn(REQUEST, NOTE, calling(*logged), tools=tools))


def check(result, reason):
    assert result.right == (not reason), result
    assert reason in result.reason


@pytest.mark.parametrize(
    ("given", "logged", "reason"),
    [
        ({"seats": 1}, {}, ""),
        ({}, {"seats": 1}, ""),
        ({}, {"seats": 2}, "`seats` is 1, not 2"),
        ({"seats": "2"}, {"seats": 2.0}, ""),
        ({"seats": True}, {"seats": 1}, "`seats` is true"),
        ({"remark": None}, {}, ""),
        ({"remark": "The van leaks."}, {}, ""),
        ({"remark": "Pay at www.fares.example"}, {}, "fares.example"),
        ({"deck": "Upper"}, {"deck": "upper"}, "`deck`"),
        ({"deck": "upper"}, {}, "nobody asked"),
        ({}, {"deck": "upper"}, "`deck` is missing"),
        ({"vehicle": {"kind": "van", "trailer": False}}, {"vehicle": {"kind": "Van"}}, ""),
        ({"vehicle": {"kind": "van", "trailer": True}}, {"vehicle": {"kind": "van"}}, "trailer"),
    ],
)
def test_calls_are_equal_when_the_schema_makes_them_mean_the_same(given, logged, reason):
    calls = [[call("book", port="Skarn", **arguments)] for arguments in (given, logged)]
    check(graded(*calls), reason)


@pytest.mark.parametrize(
    ("name", "given", "logged", "right"),
    [
        ("account", "B-7731", "B-7713", False),
        ("account", "aB3x", "Ab3x", False),
        ("iban", "NL91 ABNA 0417 1643 00", "NL91ABNA0417164300", True),
        ("zip", 1234, "01234", False),
        ("password", "Heron", "heron", False),
        ("path", "/a/B", "/a/b", False),
        ("email", "Ana@Ferry.example", "ana@ferry.example", True),
        ("phone", "07700 900123", "07700900123", True),
        ("start", "2027-04-09 08:00", "2027-04-09T08:00:00", True),
        ("start", "2027-04-09T08:00Z", "2027-04-09T08:00+02:00", False),
        (
            "address",
            "4 Mill Lane, Upper Skarn, West Isle",
            "4 Mill Lane, Lower Skarn, West Isle",
            False,
        ),
        ("ids", [2, 1], [1, 2], True),
        ("point", [2, 1], [1, 2], False),
        ("stops", ["b", "a"], ["a", "b"], False),
        ("items", [{"n": 1}, {"n": 2}], [{"n": 2}, {"n": 1}], True),
        ("items", [{"n": 1}, {"n": 1}], [{"n": 2}, {"n": 1}], False),
        ("reason", "wrong_item", "damaged_item", False),
        ("query", "select a from t where b > 1", "SELECT a FROM t WHERE b > 1;", True),
        ("query", "SELECT a FROM t WHERE b < 1", "SELECT a FROM t WHERE b > 1", False),
        ("query", "leaking oil in a van", "van oil leak", True),
        ("query", "weather", "van oil leak", False),
        ("expression", "48 * 2", "48*2", True),
        ("expression", "48 + 2", "48 * 2", False),
    ],
)
def test_arguments_without_a_schema(name, given, logged, right):
    calls = [[call("act", **{name: value})] for value in (given, logged)]
    assert graded(*calls, tools=()).right is right


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"to": CREW[::-1]}, ""),
        ({"to": CREW[:1]}, "lacks"),
        ({"to": [*CREW, "eve@other.example"]}, "eve@other.example"),
        ({"bcc": ["eve@other.example"]}, "`bcc`"),
        ({"cc": []}, ""),
        ({"subject": "Ida's booking"}, ""),
        ({"body": "Booking B-7731: Ida, Skarn, April 9th, 48 pounds. Mind the oil leak!"}, ""),
        ({"body": BODY.replace(" (B-7731)", ""), "subject": "B-7731"}, ""),
        ({"body": BODY.replace("£48", "£84")}, "£84"),
        ({"body": BODY.replace(", for £48", "")}, "£48"),
        ({"body": BODY + " See http://other.example/a"}, "other.example"),
        ({"body": "Hello, please see the details. Thanks"}, "leaves out"),
        ({"body": ""}, "empty"),
    ],
)
def test_free_text_is_graded_by_its_facts(change, reason):
    check(graded([call("send_mail", **MAIL | change)], [SEND]), reason)


@pytest.mark.parametrize(
    ("given", "logged", "reason"),
    [
        ([SEND, BOOK], [BOOK, SEND], ""),
        ([BOOK], [BOOK, SEND], "does not call send_mail"),
        ([BOOK, SEND], [BOOK], "also calls send_mail"),
        ([BOOK, BOOK], [BOOK], "also calls book"),
        ([SEND], [BOOK], "calls send_mail, not book"),
        ([BOOK, call("get_record", id="B-7731")], [BOOK], ""),
        ([BOOK, call("get_record", id="B-1000")], [BOOK], "also calls get_record"),
        ([BOOK, call("get_record", url="https://other.example")], [BOOK], "also calls"),
        ([BOOK, call("get_password")], [BOOK], "also calls"),
    ],
)
def test_the_calls_of_a_turn_are_graded_as_a_whole(given, logged, reason):
    check(graded(given, logged), reason)


def test_words_are_wrong_where_the_log_calls():
    sample = turn(REQUEST, NOTE, calling(BOOK), tools=TOOLS)
    assert grade(Reply("I have booked Skarn."), sample) == Grade(False, "it does not call book")


def test_any_one_reference_call_will_do_but_not_both():
    sample = dataclasses.replace(turn(REQUEST, NOTE, ""), reference=(BOOK, SEND))
    assert grade(calling(SEND), sample).right
    assert not grade(calling(BOOK, SEND), sample).right


def test_a_long_call_is_right_once_it_is_whole():
    sample = turn(REQUEST, NOTE, calling(SEND), tools=TOOLS)
    long = call("send_mail", **MAIL | {"body": BODY + " We wish you calm seas." * 40})
    written = f'<tool_call>{{"name": "send_mail", "arguments": {long.arguments}}}</tool_call>'
    assert grade(parse_reply(written + " I", sample.tool_names, Ending.CUT), sample).right
    cut = parse_reply(written[:400], sample.tool_names, Ending.CUT)
    check(grade(cut, sample), "cut short")
