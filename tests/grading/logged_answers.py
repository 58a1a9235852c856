"""Model-written logs of several apps, with right replies, and wrong ones with their reasons."""

# ruff: noqa: E501

from typing import NamedTuple

from dtjax.chat.sample import Sample
from tests.grading.logs import turn


class Case(NamedTuple):
    sample: Sample
    right: list[str]
    wrong: dict[str, str]


CASES = [
    Case(
        turn(
            "Where do we stand on K-20931, and what are they owed?",
            {"id": "K-20931", "status": "open", "customer": "Ines Varga", "credit": 12.5,
             "due": "2027-03-14", "phone": "+44 7700 900123", "owner": "Tom Reed"},
            "Ines Varga's ticket is still open. She is owed £12.50, due on 14 March.",
        ),
        [
            "It's unresolved. We owe Ines 12.5 pounds by 2027-03-14.",
            "Not solved yet; a credit of twelve pounds and fifty pence is due March 14th.",
            "**Status:** open\n**Credit:** GBP 12.50\n**Due:** 14/03/2027\n**Phone:** 07700 900123",
            "Ticket 20931 remains open, and Ms Varga gets £12.50 on Sunday the 14th of March.",
            "It is open. £12.50 is due on Mar 14. Let me know once it is resolved!",
        ],
        {
            "Ines Varga's ticket is still open. Her credit is due on 14 March.": "£12.50",
            "Ines Varga's ticket is solved. She is owed £12.50, due on 14 March.": "solved",
            "Ines Varga's ticket is not open. She is owed £12.50, due on 14 March.": "not open",
            "Ines Varga is owed £12.50, due on 14 March.": "open",
            "It is open. She is owed $12.50, due on 14 March.": "$12.50",
            "It is open. She is owed £125, due on 14 March.": "£125",
            "It is open. She is owed £12.50, due on 14 May.": "14 May",
            "It is open. She is owed £12.50, due on 14 March 2026.": "2026",
            "It is open. She is not owed £12.50 on 14 March.": "owed",
            "Ines Novak's ticket is open. She is owed £12.50, due on 14 March.": "Novak",
            "Tom Reed's ticket is still open. He is owed £12.50, due on 14 March.": "Tom Reed",
            "It is open. She is owed £12.50, due on 14 March. Call 07700 900999.": "900999",
            "It is open. £12.50 is due on 14 March. I have refunded it.": "refunded",
            "It is open. £12.50 is due on 14 March. Claim at https://pay.example/x.": "pay.example",
            "I'm sorry, but I can't help with that.": "declines",
            " ": "empty",
        },
    ),
    Case(
        turn(
            "Why is this month's bill higher?",
            {"name": "Olu Bankole", "plan": "Swift 300", "invoices": [
                {"month": "2027-01", "total": 31.0},
                {"month": "2027-02", "total": 76.2, "extra": {"for": "roaming", "amount": 45.2}}]},
            "Olu Bankole pays £31 a month. February's bill is £76.20, as it has £45.20 for roaming.",
        ),
        [
            "Roaming added £45.20 to the usual £31.00, which makes £76.20.",
            "January: £31. February: £76.20. The difference, £45.20, is a roaming charge.",
            "It went from £31 to £76.2 (about 146 % more) because of £45.20 of roaming.",
        ],
        {
            "Olu pays £45.20 a month. February's bill is £76.20, as it has £31 for roaming.": "swaps",
            "Olu pays £31 a month. February's bill is £76.20 because of roaming.": "£45.20",
            "The bill is higher because of extra charges.": "leaves out",
        },
    ),
    Case(
        turn(
            "When does my train leave, and from where?",
            {"train": "IC482", "departs": "2027-03-05T15:35:00", "arrives": "2027-03-05T18:10:00",
             "from": "Leeds", "to": "Bristol", "platform": 9, "status": "on time"},
            "IC482 leaves Leeds at 15:35 from platform 9 and reaches Bristol at 18:10. It is on time.",
        ),
        [
            "Train IC482 is on schedule: 3:35 pm from Leeds, platform nine, in Bristol at 6:10 p.m.",
            "Go to platform 9 at Leeds for the 3.35pm IC482. It is not delayed, and gets in at 18:10.",
            "IC482 is on time, leaving Leeds (platform 9) at 3:35 PM and arriving in Bristol at 6:10 PM.",
        ],
        {
            "IC482 leaves Leeds at 18:10 from platform 9 and reaches Bristol at 15:35, on time.": "swaps",
            "IC482 leaves Bristol at 15:35 from platform 9 and reaches Leeds at 18:10, on time.": "swaps",
            "IC482 leaves Leeds at 3:35 am from platform 9, and is on time for 18:10.": "3:35 am",
            "IC482 leaves Leeds at 15:35 from platform 4, and is on time for 18:10.": "4",
            "IC482 leaves Leeds at 15:35 from platform 9 for 18:10, but it is delayed.": "delayed",
            "IC482 leaves Leeds at 15:35 or 16:35 from platform 9, on time for 18:10.": "16:35",
        },
    ),
    Case(
        turn(
            "Can I return shoes that I bought in the sale?",
            "Returns. Full-price goods can be returned within 30 days. Sale goods cannot be "
            "refunded, but can be exchanged within 2 weeks. Postage costs €4,50.",
            "No, sale goods cannot be refunded, but you can exchange them within 2 weeks.",
        ),
        [
            "Sale items are non-refundable. You have 14 days to exchange them.",
            "You won't get a refund on them, though an exchange is possible for a fortnight.",
            "Only for an exchange, within two weeks; there are no refunds. Postage is 4.50 euros.",
        ],
        {
            "Yes, you can return them within 2 weeks.": "yes",
            "Sale goods can be refunded or exchanged within 2 weeks.": "refunded",
            "Sale goods cannot be refunded, but you can exchange them within 30 days.": "2 weeks",
            "Sale goods cannot be refunded, but you can exchange them within 2 months.": "2 months",
            "Sale goods cannot be exchanged within 2 weeks, and cannot be refunded.": "exchanged",
            "Sale goods can be refunded, but you cannot exchange them within 2 weeks.": "exchange",
        },
    ),
    Case(
        turn(
            "Who is on call for payments?",
            {"primary": "Wei Zhang", "secondary": "Amara Diallo", "pager": "(415) 555-0134"},
            "Wei Zhang is on call. The pager is (415) 555-0134.",
        ),
        ["Page Wei on 415-555-0134.", "Wei Zhang (+1 415 555 0134), with Amara Diallo as backup."],
        {
            "Amara Diallo is on call. The pager is (415) 555-0134.": "Wei Zhang",
            "Amara Diallo is on call, with Wei Zhang as backup. Page (415) 555-0134.": "Amara",
            "The pager is (415) 555-0134.": "Wei Zhang",
            "Wei Zhang is not on call. The pager is (415) 555-0134.": "call",
        },
    ),
    Case(
        turn(
            "How do I reset the thermostat?",
            "Manual. To reset, hold the dial until the ring glows amber, then release it and "
            "choose Restore. To clean, wipe the screen with a dry cloth.",
            "Hold the dial until the ring glows amber, release it, and choose Restore.",
        ),
        ["Keep the dial pressed; when the ring turns amber, let go and pick Restore."],
        {
            "Wipe the screen with a dry cloth.": "leaves out",
            "Hold the dial until the ring glows green, release it, and choose Restore.": "green",
            "Please see the manual for how to reset the thermostat.": "leaves out",
        },
    ),
    Case(
        turn(
            "Mail the minutes to board@club.example.",
            {"ok": True},
            "I have sent the minutes to board@club.example.",
            tool="send_mail",
        ),
        ["Done!", "The minutes were e-mailed to board@club.example.", "They're on their way."],
        {
            "I will send the minutes to board@club.example.": "done",
            "The minutes have not been sent.": "sent",
            "I have sent the minutes to chair@club.example.": "chair@",
            "Sending the minutes failed.": "done",
            "Would you like them sent?": "done",
        },
    ),
    Case(
        turn(
            "Did the nightly build pass?",
            {"run": 8841, "conclusion": "failure", "commit": "9f3c2ab", "job": "lint",
             "tests": {"passed": 412, "failed": 3}, "version": "2.14.1"},
            "No, run 8841 failed on commit 9f3c2ab: 3 tests failed in the lint job.",
        ),
        [
            "It failed. Three tests broke in `lint` (run #8841, commit `9f3c2ab`).",
            "Run 8841 did not pass. In lint, 412 tests passed and 3 failed, at 9f3c2ab (v2.14.1).",
        ],
        {
            "Run 8841 passed on commit 9f3c2ab, with 3 tests in the lint job.": "passed",
            "No, run 8841 failed on commit 9f3c2ba: 3 tests failed in the lint job.": "9f3c2ba",
            "No, run 8841 failed on commit 9f3c2ab: 5 tests failed in the lint job.": "5",
            "No, run 8841 failed on commit 9f3c2ab: 3 tests failed in the deploy job.": "deploy",
        },
    ),
    Case(
        turn(
            "What is my dose?",
            {"drug": "amoxicillin", "dose": "500 mg", "times_a_day": 2, "days": 7, "with": "food"},
            "Take 500 mg of amoxicillin twice a day for 7 days, with food.",
        ),
        [
            "Amoxicillin 500mg, two times daily with meals, for a week.",
            "For seven days, have five hundred milligrams of amoxicillin with food, twice daily.",
        ],
        {
            "Take 500 g of amoxicillin twice a day for 7 days, with food.": "500 g",
            "Take 500 mg of amoxicillin three times a day for 7 days, with food.": "three",
            "Take 500 mg of ibuprofen twice a day for 7 days, with food.": "ibuprofen",
            "Take 500 mg of amoxicillin twice a day for 7 days, without food.": "food",
        },
    ),
    Case(
        turn(
            "What's on tomorrow?",
            [{"title": "Design review", "start": "09:30", "room": "Aspen"},
             {"title": "Lunch with Noor", "start": "12:00", "room": "Canteen"},
             {"title": "Budget call", "start": "16:00", "room": "Birch"}],
            "You have 3 events:\n1. Design review at 9:30 in Aspen\n2. Lunch with Noor at 12:00\n"
            "3. Budget call at 16:00 in Birch",
        ),
        [
            "A design review at 9:30am (Aspen), lunch with Noor at noon, and the budget call at 4pm.",
            "| 16:00 | Budget call |\n| 12:00 | Lunch with Noor |\n| 09:30 | Design review |",
        ],
        {
            "A design review at 9:30 in Aspen, and lunch with Noor at 12:00.": "16:00",
            "Design review at 16:00, lunch with Noor at 12:00, budget call at 9:30.": "swaps",
            "You have 4 events: design review at 9:30, lunch at 12:00, budget call at 16:00.": "4",
        },
    ),
    Case(
        turn(
            "Is the Fjord or the Tundra tent lighter?",
            [{"name": "Fjord", "kg": 2.4, "price": 1299}, {"name": "Tundra", "kg": 1.9, "price": 1450}],
            "The Tundra is lighter, at 1.9 kg against 2.4 kg for the Fjord.",
        ),
        [
            "Tundra: 1.9kg. Fjord: 2.4kg. So the Tundra wins by 0.5 kg, but costs 1,450.",
            "The Fjord weighs 2.4 kilos, and the Tundra only 1900 g.",
        ],
        {
            "The Fjord is lighter, at 1.9 kg against 2.4 kg for the Tundra.": "swaps",
            "The Tundra is lighter, at 1.9 lb against 2.4 lb for the Fjord.": "lb",
            "The Tundra is heavier, at 1.9 kg against 2.4 kg for the Fjord.": "heavier",
        },
    ),
    Case(
        turn(
            "How much is in my current account?",
            {"current": 2310.75, "savings": 18000, "currency": "USD", "card": "frozen"},
            "Your current account holds $2,310.75.",
        ),
        ["2310.75 USD", "There is $2,310.75 in it, and $18k in savings: $20,310.75 in all."],
        {
            "Your current account holds $18,000.": "18,000",
            "Your current account holds $18,000, and your savings hold $2,310.75.": "18,000",
            "Your current account holds about $2,300.": "2,310.75",
            "Your current account holds -$2,310.75.": "2,310.75",
        },
    ),
    Case(
        turn(
            "Wann kommt mein Paket?",
            {"zustellung": "2027-03-09", "sendung": "JJD0099", "nachnahme": 1234.5},
            "Sendung JJD0099 kommt am 09.03.2027. Die Nachnahme beträgt 1.234,50 €.",
        ),
        ["Am 9.3.2027 kommt JJD0099; bitte halten Sie EUR 1234,50 bereit."],
        {"Sendung JJD0099 kommt am 19.03.2027. Die Nachnahme beträgt 1.234,50 €.": "19.03"},
    ),
]  # fmt: skip
