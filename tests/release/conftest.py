import json
import shutil

import pytest

from tests.references import ROOT

RELEASE = ROOT / "tests" / "fixtures" / "release-0.1.0"
PINS = json.loads((RELEASE / "pins.json").read_text())


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Works in a copy of the recorded folder, where the recorded command lines apply."""
    folder = shutil.copytree(RELEASE, tmp_path / "release")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def agent_release(tmp_path, monkeypatch):
    """Works in a copy of what commit 094625e stored for agent logs."""
    folder = shutil.copytree(RELEASE.with_name("commit-094625e"), tmp_path / "release")
    monkeypatch.chdir(folder)
    return folder
