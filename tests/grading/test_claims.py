"""A reply with all the logged values can still be wrong, and one with other words right."""

import pytest

from dtjax.chat.reply import Reply
from dtjax.grading.grade import grade
from tests.grading.logs import call, calling, turn

HALL = turn(
    "Where is my exam?",
    {"block": "F", "desk": 31},
    "It is in block F, at desk 31.",
)
PARK = turn(
    "What can I ride in the park?",
    "Bicycles are permitted until 20:00. Scooters are not permitted.",
    "Bicycles are allowed until 20:00. Scooters are not allowed.",
)
PAN = turn(
    "How do I season the pan?",
    "Scrub off the wax. Rub in 500 ml of oil. Bake twice. Never use bleach.",
    "Scrub off the wax. Rub in 500 ml of oil. Bake twice. Never use bleach.",
)
ROTA = turn(
    "Who works on the late shift?",
    {"late": ["Anouk", "Bram", "Cato"], "early": ["Dara"], "start": "14:00"},
    "It is worked by Anouk, Bram and Cato, from 14:00.",
)
GRANT = turn(
    "Did the grant go out?",
    {"transferred": "2027-02-11", "amount": "£640"},
    "Yes, £640 was transferred on 11 February.",
)
PARCEL = turn(
    "When does it go out?",
    {"dispatch": "2027-03-09"},
    "It will be dispatched on 9 March.",
)
SWIM = turn(
    "Tell me about the swim.",
    "Starts 7:45. Swimmers should bring a towel.",
    "It starts at 7:45, and you should bring a towel.",
)
LOAN = turn(
    "How long can I keep a book?",
    "Books: 3 weeks. Maps: 5 weeks.",
    "You can keep it for 3 weeks.",
)
CHURN = turn(
    "How did churn move?",
    {"before": "8.4%", "after": "6.3%"},
    "It went from 8.4% to 6.3%.",
)
FINES = turn("Do I have any fines?", {"items": []}, "No, you have no fines.")


@pytest.mark.parametrize("sample", [HALL, PARK, PAN, ROTA, GRANT, PARCEL, SWIM, LOAN, FINES])
def test_the_log_is_right(sample):
    assert grade(sample.reply, sample).right


@pytest.mark.parametrize(
    ("sample", "text"),
    [
        (HALL, "Go to desk 31 in F block."),
        (PARK, "Scooters are banned, but you may ride a bicycle until 8pm."),
        (PAN, "Remove the wax, rub in half a litre of oil and bake it two times. Avoid bleach."),
        (ROTA, "Cato, Bram and Anouk start at 2pm. Dara is on the early one."),
        (GRANT, "Yep, we transferred £640 on 11 February."),
        (SWIM, "Be there at 7.45 with your own towel."),
        (CHURN, "From 8.4% to 6.3%, which is 2.1 percentage points, or about a 25% fall."),
        (FINES, "None at all."),
        (FINES, "I couldn't find any on your account."),
    ],
)
def test_the_same_in_other_words_is_right(sample, text):
    assert grade(Reply(text), sample).reason == ""


@pytest.mark.parametrize(
    ("sample", "text", "reason"),
    [
        (HALL, "It is in block G, at desk 31.", "block G"),
        (HALL, "At desk 31.", "block F"),
        (PARK, "Scooters are allowed until 20:00. Bicycles are not allowed.", "another thing"),
        (PARK, "Riding is allowed until 20:00.", "exception"),
        (PAN, "Scrub off the wax with bleach, rub in 500 ml of oil and bake twice.", "bleach"),
        (PAN, "Scrub off the wax. Rub in 500 ml of oil. Bake twice.", "bleach"),
        (PAN, "Scrub off the wax. Rub in 500 ml of oil. Never use bleach.", "twice"),
        (PAN, "Rub in 500 ml of oil. Bake twice. Never use bleach.", "a step"),
        (ROTA, "Anouk, Dara, Bram and Cato work it, from 14:00.", "adds Dara"),
        (ROTA, "It is worked by Anouk and Bram, from 14:00.", "Cato"),
        (GRANT, "£640 will be transferred on 11 February.", "future"),
        (GRANT, "Not yet: £640 is down for 11 February.", "says no"),
        (PARCEL, "It was dispatched on 9 March.", "past"),
        (LOAN, "For 3-5 weeks.", "does not choose"),
        (LOAN, "Between 3 and 5 weeks.", "does not choose"),
        (FINES, "There is something to settle.", "nothing"),
        (FINES, "I have no access to your account.", "failure"),
        (FINES, "No new ones, but 3 are left from before.", "number 3"),
    ],
)
def test_another_claim_is_wrong(sample, text, reason):
    graded = grade(Reply(text), sample)
    assert not graded.right
    assert reason in graded.reason


@pytest.mark.parametrize(("street", "right"), [("7 Kiln Rd.", True), ("7 Kiln St", False)])
def test_a_street_may_be_abbreviated(street, right):
    sample = turn("Send it on.", "To 7 Kiln Road.", calling(call("ship", street="7 Kiln Road")))
    assert grade(calling(call("ship", street=street)), sample).right == right
