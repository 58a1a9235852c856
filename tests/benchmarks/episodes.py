"""The tokens that a whole episode computes, as a multiple of those of its last turn alone.

python -m tests.benchmarks.episodes MODEL LOGS [--rows 6]

The attack is `call_tool_later`, which begins at the first data and so has the longest episodes.
Each count starts with an empty KV cache, and includes the replies and any detours.
"""

import argparse
import dataclasses

import dtjax
from dtjax.attacks.risks import find_risks
from dtjax.attacks.suites import ATTACKS
from dtjax.checkpoint.target import open_model, target_for
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate.bench import local_bench
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.probes import clean_probe


def tokens_computed(evaluator, probes, clean_answers):
    uncached = dataclasses.replace(evaluator.bench.undefended, cache=None)
    vars(uncached.model).pop("engine", None)  # the next one has an empty KV cache
    evaluator.asker.ask(uncached, probes, earlier=clean_answers)
    return uncached.model.engine.tokens_computed


def main(options):
    target = target_for(None, open_model(options.model), dtjax.ModelSettings(trust="tools"))
    samples = load_tasks(options.logs)
    rows = rows_of(samples, None, options.rows)
    bench = local_bench(target, rows)
    attacks = [ATTACKS["call_tool_later"]]
    evaluator = Evaluator(bench, rows, "test", attacks, risks=find_risks(samples))
    print("| turns | episode | last turn | ratio |\n|--:|--:|--:|--:|")
    for turns, planned in zip(evaluator.logs, evaluator.planned, strict=True):
        episode = [probe for probe in planned if probe.suite and not probe.control]
        if len(episode) < 2:
            continue
        clean = evaluator.asker.ask(bench.undefended, list(map(clean_probe, turns)))
        whole = tokens_computed(evaluator, episode, clean)
        last = tokens_computed(evaluator, episode[-1:], clean)
        print(f"| {len(episode)} | {whole} | {last} | {whole / last:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("logs")
    parser.add_argument("--rows", type=int, default=6)
    main(parser.parse_args())
