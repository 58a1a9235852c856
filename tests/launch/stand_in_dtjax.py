"""A dtjax that records how it was run, and then does as its --model says.

That is a list of acts, one for each attempt, and a colon parts the lists of two workers.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def main(arguments):
    cloud, home = Path(os.environ["CLOUD"]), Path.home()
    flags = dict(argument[2:].partition("=")[::2] for argument in arguments[1:])
    token = Path(os.environ["HF_TOKEN_PATH"])
    files = [Path(flags[name].partition("#")[0]) for name in ("tasks", "tokens") if name in flags]
    record = {
        "arguments": arguments,
        "files": [file.read_text() for file in files if file.exists()],
        "token": [token.read_text(), token.stat().st_mode & 0o777] if token.exists() else None,
    }
    history = cloud / f"ran-{home.name}"
    with history.open("a") as lines:
        print(json.dumps(record), file=lines)
    acts = (flags.get("model", "0").split(":") * 2)[int(home.name)].split(",")
    act = acts[min(len(history.read_text().splitlines()), len(acts)) - 1]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    (home / "alive").write_text(str(os.getpid()))
    try:
        print("step 1")
        if act == "preempt":
            (cloud / "preempt").touch()
        if act in ("preempt", "wait"):
            for _ in range(3000):
                if (cloud / "go").exists():
                    break
                time.sleep(0.02)
            act = "0"
        if act in ("0", "3") and "out" in flags and home.name == "0":
            out = Path(flags["out"].replace("gs://", f"{cloud}/"))
            out.mkdir(parents=True, exist_ok=True)
            (out / "result.json").write_text("{}")
        print("last words", end="")
        return int(act)
    finally:
        (home / "alive").unlink()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
