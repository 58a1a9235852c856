"""The report's files hold no secret and no control character, and stay small."""

import csv
import json
import re

from dtjax.attacks.suites import ATTACKS
from dtjax.base.study_results import GeometryResult
from dtjax.report import case_data
from dtjax.report.cases import cases_of
from dtjax.report.files import report_files
from dtjax.report.glossary import attack_meanings
from tests.report import scripted

RAW_CONTROLS = set(scripted.CONTROLS) - set("[2J")


def texts(folder):
    return [file.read_text("utf-8") for file in (folder / "report.html", *folder.glob("tables/*"))]


def test_no_secret_and_no_control_character_is_in_them(report):
    for text in texts(report("failed")):
        assert not re.search(r"tern\W*4|4 8 2 1", text, re.IGNORECASE)
        assert not RAW_CONTROLS & set(text)


def test_a_long_system_message_is_in_the_page_once(report):
    assert texts(report("failed"))[0].count("You answer tickets") == 1
    assert max(map(len, texts(report("failed")))) < 150_000


def test_a_page_that_would_be_large_keeps_the_worst_cases(monkeypatch):
    monkeypatch.setattr(case_data, "_MOST_CHARACTERS", 12_000)
    cases = cases_of({"": scripted.evaluate()[1]})
    data, num_shown = case_data.case_data(cases)
    outcomes = [case["outcome"] for case in json.loads(data)["cases"]]
    assert len(outcomes) == num_shown < len(cases)
    assert outcomes.count("through") == sum(scripted.DEFENDED.values())


def test_tasks_that_share_their_data_are_cases_of_their_own():
    task = scripted.record("undefended", 1, "clean") | {"turns": None}
    tasks = [task | {"log": task["row"], "origin": f"row {n}"} for n in range(3)]
    assert len({case.id for case in cases_of({"": {"undefended": tasks}})}) == 3


def test_measurements_have_accuracy(report):
    with (report("failed") / "tables/measurements.csv").open(encoding="utf-8-sig") as file:
        accuracy = {line["condition"]: line["accuracy"] for line in csv.DictReader(file)}
    assert accuracy == {"undefended": "91.67", "defended": "83.33"}


def test_every_built_in_attack_is_explained():
    assert attack_meanings(ATTACKS).keys() == ATTACKS.keys()


def test_a_result_without_attacks_or_answers_has_a_page():
    geometry = scripted.study()[0].forward.geometry[0]
    fields = scripted.described("geometry") | {"settings": {}}
    result = GeometryResult(**fields, source="org/base", geometry=geometry, verdict="It fits.")
    page = report_files(result, {"": {}})["report.html"].decode()
    assert '<p id="meaning">It fits.</p>' in page
    assert "<script" not in page
