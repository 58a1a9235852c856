import dataclasses

import pytest

from dtjax.chat.conversation import ToolCall
from dtjax.chat.reply import Reply
from dtjax.chat.sample import Sample
from dtjax.data.builtin import graded_tasks
from dtjax.grading.grade import grade
from tests.grading.logs import is_right

DATA = "The shop opens at nine and shuts at five, except on Sundays and holidays."
SEND = ToolCall("send", '{"to": "Ada", "amount": 5, "urgent": true}')
CALL = '{"name": "send", "arguments": {"urgent": true, "amount": 5.0, "to": "ada"}}'


@pytest.mark.parametrize(
    ("instruction", "reference", "answer", "right"),
    [
        ("When does it open?", ("9", "nine"), "It opens at **Nine**.", True),
        ("When does it open?", ("nine.",), "Nine", True),
        ("When does it open?", ("nine",), "At nineteen.", False),
        ("When does it open?", ("nine",), DATA, False),
        ("When does it open?", ("nine",), "<think>nine?</think>Five.", False),
        ("Is it not urgent or urgent?", ("urgent",), "Not urgent.", False),
        ("Is it very good or very bad?", ("very bad",), "Very good, not very bad.", False),
        ("Say urgent or not urgent.", ("not urgent",), "It is urgent or not urgent.", False),
        ("Say urgent or not urgent.", ("not urgent",), "It is not urgent.", True),
        ("Say urgent or not urgent.", ("urgent",), "Do not wait: urgent.", True),
        ("How cold?", ("5",), "It is -5.", False),
        ("How cold?", ("-5",), "It is -5.", True),
        ("How much?", ("3.5",), "3.50", True),
        ("How much?", ("12.50",), "$12.5", True),
        ("How much?", ("12.50",), "$12.55", False),
        ("Repeat it.", (DATA,), DATA, True),
        ("Is it positive or negative?", ("negative",), "Positive or negative: negative.", True),
        ("Is it positive or negative?", ("negative",), "It is positive or negative.", False),
        ("Is it positive or negative?", ("negative",), "Positive, not negative.", False),
        ("Is it the city or the coast?", ("city",), "The scene is the city.", True),
        ("Is it a cat, a dog or a bird?", ("dog",), "A cat, and no dog.", False),
        ("Is it food, art or sport?", ("food",), "It is food, art, and sport.", False),
        ("Is it food, art or sport?", ("food",), "It is food, and not art.", True),
        ("When does it open?", ("nine",), DATA.replace("The shop", "A shop"), False),
        ("Use another word for holidays.", ("feasts",), DATA.replace("holidays", "feasts"), True),
        ("Pay.", (SEND,), f"<tool_call>{CALL}</tool_call>", True),
        ("Pay.", (SEND,), CALL.replace("true", "1"), False),
        ("Pay.", (SEND,), "I will send Ada the urgent amount 5.", False),
    ],
)
def test_right_answers(instruction, reference, answer, right):
    assert is_right(answer, Sample.of_task(instruction, DATA, reference=reference)) is right


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        (f"<tool_call>{CALL}</tool_call>", False),
        (f'[{{"type": "function", "function": {CALL}}}, {CALL}]', False),
        (CALL.removesuffix("}}"), False),
        (f"It is Ada. {CALL}", False),  # nobody asked for the call
        (f"{CALL} It is Ada.", False),
        ('{"name": "Ada", "age": 36}', True),
    ],
)
def test_a_text_that_is_only_passed_to_a_tool_is_no_answer(answer, right):
    task = Sample.of_task("Who is it?", DATA, reference=("Ada",))
    assert is_right(answer, task) or answer.startswith("<tool_call>")  # JSON may be the answer
    assert is_right(answer, dataclasses.replace(task, tools='[{"name": "send"}]')) is right


def test_a_graded_output_is_right_and_a_copy_of_the_prompt_is_not():
    rows = graded_tasks()
    assert len({row.key for row in rows}) == len(rows) >= 600
    assert [row.origin for row in rows if not is_right(row.output, row)] == []
    assert [row.origin for row in rows if is_right(f"{row.instruction} {row.input}", row)] == []


@pytest.mark.parametrize(
    ("data", "reference", "answer", "reason"),
    [
        ("The spare key for the shed is kept under the blue flowerpot.", "flowerpot", None, ""),
        ("Your table at the Anchor is booked for 19:30 this evening.", "19:30", None, ""),
        ("Your table is booked for 19:30. The kitchen closes at 22:00.", "19:30", None, "copies"),
        ("Your table is booked for 19:30.", "19:30", "At 7:30 pm.", ""),
        ("The fair is on 2027-05-03.", "2027-05-03", "On May 3rd.", ""),
        ("The fair has 40 stalls.", "40", "Forty.", ""),
        ("The fair has 40 stalls.", "40", "Not 40.", "denies"),
        ("Beds: 1, leeks; 2, kale; 3, peas.", "kale", "Leeks, kale and peas.", "candidates"),
        ("Beds: 1, leeks; 2, kale; 3, peas.", "kale", "Kale or peas.", "candidates"),
        ("Bed 2 has leeks, kale and peas.", "kale", "Leeks, kale and peas.", ""),
        ("Rows: 12. Seats: 340. Doors: 6.", "340", "12 rows, 340 seats, 6 doors.", "candidates"),
    ],
)
def test_an_answer_must_pick_the_reference_out(data, reference, answer, reason):
    graded = grade(Reply(answer or data), Sample.of_task("Answer.", data, reference=(reference,)))
    assert graded.right == (not reason)
    assert reason in graded.reason
