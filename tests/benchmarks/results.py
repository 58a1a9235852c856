"""Keeps each measurement as it comes, so that a run can be resumed."""

import dataclasses
import json
import pathlib

from dtjax.base import storage


class Results:
    """A file with a JSON object on each line. Earlier lines are used only if `resumes`."""

    def __init__(self, path, resumes):
        self._path = pathlib.Path(path)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        lines = self._path.read_text().splitlines() if resumes else []
        self._kept = {entry["key"]: entry["value"] for entry in map(json.loads, lines)}

    def fetch(self, name, inputs, measure):
        """Returns what `measure()` does, as JSON values, unless that is kept for these inputs."""
        key = f"{name} {storage.digest(inputs)[:12]}"
        if key not in self._kept:
            line = json.dumps({"key": key, "value": measure()}, default=dataclasses.asdict)
            with self._path.open("a") as file:
                print(line, file=file)
            self._kept[key] = json.loads(line)["value"]
        return self._kept[key]
