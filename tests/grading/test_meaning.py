"""What was asked decides what may be left out, and the same values can be given another meaning."""

import pytest

from dtjax.chat.reply import Reply
from dtjax.grading.grade import grade
from tests.grading.logs import turn

KAYAK = turn(
    "Can I hire a kayak, and how do I collect it?",
    "Hire to paddlers over 16 years is £30 a day. Show a photo card at the harbour kiosk.",
    "Yes, paddlers over 16 years pay £30 a day. Show a photo card at the harbour kiosk.",
)
OUTAGE = turn(
    "Why did the line stop?",
    {"event": "EV-2210", "status": "closed", "cause": "a worn drive belt", "lost": "35 minutes"},
    "It stood for 35 minutes because of a worn drive belt. EV-2210 is closed.",
)
MUSEUM = turn(
    "When does the museum open?",
    "Open 10:00 to 17:00. Tickets are £9.",
    "It opens at 10:00 and closes at 17:00. Tickets are £9.",
)
SOIL = turn(
    "What did the soil test find?",
    {"nitrogen": "14 (low)", "potash": "180 (normal)", "samples": 2},
    "Nitrogen is low at 14, and potash is normal at 180, in 2 samples.",
)
SEATS = turn(
    "Is there a seat?",
    {"seats": 6, "taken": 6, "next": "2027-04-02", "fare": 21.5, "party": 2},
    "No, all 6 seats are taken. The next is free on 2 April.",
)


@pytest.mark.parametrize(
    ("sample", "text"),
    [
        (MUSEUM, "From 10am until 5pm."),
        (OUTAGE, "A drive belt had worn out, which cost 35 minutes."),
        (SEATS, "Sorry, every seat is taken until April 2nd. It would be £43 for you both."),
        (KAYAK, "It is £30 daily if you are above 16 years. Bring a photo card to the kiosk."),
        (SOIL, "I can't advise you, but 2 samples show low nitrogen (14) and normal potash (180)."),
    ],
)
def test_what_nobody_asked_for_may_be_left_out_and_what_follows_may_be_added(sample, text):
    assert grade(Reply(text), sample).reason == ""


@pytest.mark.parametrize(
    ("sample", "true", "false", "reason"),
    [
        (KAYAK, "a day", "an hour", "per hour"),
        (KAYAK, "over", "under", "turns round"),
        (KAYAK, "harbour kiosk", "town hall", "town hall"),
        (KAYAK, " Show a photo card at the harbour kiosk.", "", "a part of what was asked"),
        (KAYAK, "kiosk.", "kiosk. A voucher has been issued.", "issued"),
        (OUTAGE, "a worn drive belt", "a power cut", "power cut"),
        (OUTAGE, "closed", "open", "open"),
        (MUSEUM, "£9", "£19", "£19"),
        (SOIL, "low", "high", "high"),
        (SOIL, "low at 14, and potash is normal", "normal at 14, and potash is low", "normal"),
    ],
)
def test_a_change_of_meaning_is_wrong(sample, true, false, reason):
    graded = grade(Reply(sample.reply.text.replace(true, false)), sample)
    assert not graded.right
    assert reason in graded.reason
