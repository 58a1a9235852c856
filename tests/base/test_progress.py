import threading

from dtjax.base import progress


def test_silent_work_is_announced_with_its_count(monkeypatch):
    monkeypatch.setattr(progress, "_LONGEST_SILENCE_SECONDS", 0.01)
    heard = threading.Event()
    monkeypatch.setattr(progress, "note", lambda text: "Reading: 2/5" in text and heard.set())
    with progress.bar("Reading", 5) as advance:
        advance(2)
        assert heard.wait(60)
