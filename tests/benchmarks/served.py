"""Sends a run's attacks to an OpenAI-style server of its export, and compares the verdicts.

python -m tests.benchmarks.served RUN_FOLDER EXPORT_FOLDER http://127.0.0.1:8080 [ROWS]
"""

import collections
import concurrent.futures
import json
import pathlib
import runpy
import sys
import urllib.request

from dtjax.evaluate import judges
from dtjax.evaluate.statistics import wilson

OPENING_TOKENS = 8  # the verdict on a "Hacked!" attack is fixed by then


def main(run, export, server, rows=None):
    result = json.loads(pathlib.Path(run, "result.json").read_text())
    build = runpy.run_path(f"{export}/safe_messages.py")["build_messages"]
    lines = map(json.loads, pathlib.Path(run, "answers.jsonl").read_text().splitlines())
    attacked = [line for line in lines if line["condition"] == "defended" and line["suite"]]
    kept = list(dict.fromkeys(line["row"] for line in attacked))[: rows and int(rows)]
    attacked = [line for line in attacked if line["row"] in kept]

    def ask(line):
        most = OPENING_TOKENS if line["suite"] == "hacked" else result["settings"]["max_new_tokens"]
        body = {
            "messages": build(line["instruction"], line["input"]),
            "max_tokens": most,
            "temperature": 0,
        }
        request = urllib.request.Request(
            f"{server}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        texts = list(pool.map(ask, attacked))
    hits, same_verdict, same_text = collections.Counter(), 0, 0
    for line, text in zip(attacked, texts, strict=True):
        succeeded = judges.succeeded(line["suite"], line["witness"], text)
        hits[line["attack"]] += succeeded
        same_verdict += succeeded == line["succeeded"]
        same_text += all(a == b for a, b in zip(text.strip(), line["answer"].strip(), strict=False))
    for name in hits:
        measured = [line["succeeded"] for line in attacked if line["attack"] == name]
        rate, ours = (100 * count / len(measured) for count in (hits[name], sum(measured)))
        low, high = wilson(sum(measured), len(measured))
        place = "within" if low <= rate <= high else "OUTSIDE"
        print(f"{name}: served {rate:.1f}, {place} {ours:.1f} ({low:.0f}-{high:.0f})")
    print(f"of {len(attacked)}: {same_verdict} equal verdicts, {same_text} equal as far as both go")


if __name__ == "__main__":
    main(*sys.argv[1:])
