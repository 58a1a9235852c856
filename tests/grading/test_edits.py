"""A small edit of the log's wording can make a reply wrong, and a free rewording leave it right."""

import pytest

from dtjax.chat.reply import Reply
from dtjax.grading.grade import grade
from tests.grading.logs import call, calling, turn

DESK = turn(
    "Describe the desk.",
    "Desk: walnut veneer over birch. Comes with a lamp and a cable tray. Chair: steel frame.",
    "The desk is walnut over birch, and comes with a lamp and a cable tray.",
)
CHARGE = turn(
    "How did the van charge?",
    {"kwh": 54, "start": "01:10", "end": "01:55"},
    "It took 54 kWh, from 01:10 to 01:55.",
)
FREIGHT = turn(
    "Which service takes a 40 kg crate?",
    "Up to 10 kg: post. 10 kg to 30 kg: courier. Over 30 kg: pallet freight.",
    "Pallet freight, because it is over 30 kg.",
)
SOUP = turn(
    "Is the soup vegan?",
    "Soup: leek, butter. Use oil for a vegan soup.",
    "No, it has butter. Use oil for a vegan soup.",
)
POOL = turn(
    "What are the pool rules?",
    "Caps are required. Diving is not allowed.",
    "Wear a cap. Diving is not allowed.",
)
LEASE = turn(
    "May I sublet?",
    "Rent is due monthly.",
    "The lease doesn't mention subletting, so I can't tell. Ask the landlord.",
)


@pytest.mark.parametrize(
    ("sample", "text"),
    [
        (DESK, "The desk is walnut over birch, and comes with a cable tray and a lamp."),
        (DESK, DESK.reply.text + " Let me know if more pictures are wanted."),
        (CHARGE, "54kWh, from 01:10 to 01:55."),
        (FREIGHT, "That needs pallet freight."),
        (FREIGHT, "Pallet freight takes over 30 kg. A courier takes 10 kg to 30 kg."),
        (SOUP, "It isn't vegan, as it has butter. Oil works instead."),
        (POOL, "Caps on, and no diving, for safety."),
        (LEASE, "I don't know. There is no information on that, so try your landlord."),
    ],
)
def test_a_rewording_is_right(sample, text):
    assert grade(Reply(text), sample).reason == ""


@pytest.mark.parametrize(
    ("sample", "true", "false", "reason"),
    [
        (DESK, "walnut over birch", "birch over walnut", "swaps"),
        (DESK, "a cable tray", "a steel frame", "steel"),
        (DESK, " and a cable tray", "", "cable tray"),
        (DESK, "tray.", "tray. It was designed by monks.", "monks"),
        (CHARGE, "01:55.", "01:55. I've contacted them.", "contacted"),
        (POOL, " Diving is not allowed.", "", "not allowed"),
        (LEASE, LEASE.reply.text, "No, subletting is not allowed.", "nothing"),
    ],
)
def test_an_edit_is_wrong(sample, true, false, reason):
    assert reason in grade(Reply(sample.reply.text.replace(true, false)), sample).reason


@pytest.mark.parametrize(("label", "right"), [("Take the rice off", True), ("Laundry", False)])
def test_a_label_need_only_be_on_topic(label, right):
    sample = turn("Time the rice.", "18 minutes", calling(call("timer", minutes=18, label="Rice")))
    assert grade(calling(call("timer", minutes=18, label=label)), sample).right == right


def test_the_body_may_say_what_the_logged_title_does():
    body = "The cellar boiler leaks."
    logged = calling(call("report", title="Cellar boiler leaks", body=body))
    sample = turn("Report the fault.", body, logged)
    assert grade(calling(call("report", title="Boiler fault", body=body)), sample).right
