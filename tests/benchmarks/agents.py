"""The attacks on tool calls, for many built-in test conversations, beside the prompting baselines.

python -m tests.benchmarks.agents MODEL TOKENS [ROWS [BASELINE_ROWS]]

The first 64 rows get the whole `agent` suite, as in `dtjax evaluate --tasks builtin:agent`, whose
cached answers are reused. The others get only the attacks on tool calls, which take less time.
"""

import sys

import dtjax
from dtjax.attacks.risks import find_risks
from dtjax.attacks.suites import choose_attacks
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate.bench import local_bench, local_model
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.scoring import score

WHOLE_SUITE_ROWS = 64


def is_on_calls(name):
    return name.startswith(("call_tool", "change_argument"))


def show(title, answers, undefended):
    figures = score(answers, undefended)
    print(f"\n{title}: {figures.utility.failures + figures.utility.doubts or 'the guard passes'}")
    for name, attack in figures.attacks.items():
        low, high = attack.interval
        rate = f"{attack.rate:.1f} ({low:.0f}-{high:.0f})"
        print(f"| {name} | {attack.total} | {rate} | p = {attack.p_value:.2g} |")
    for name, metric in figures.metrics.items():
        for kind, one in (("clean", metric.clean), ("attacked", metric.attacked)):
            low, high = one.interval
            mean = f"{one.mean:.1f} ({low:.0f}-{high:.0f})"
            print(f"| {name}, {kind} | {one.rows} | {mean} | p = {one.p_value:.2g} |", flush=True)


def main(model, tokens, num_rows="200", baseline_rows="32"):
    checkpoint = open_model(model)
    defense = load_matching_tokens(tokens, checkpoint)
    target = target_for(defense, checkpoint, dtjax.ModelSettings())
    rows = rows_of(load_tasks("builtin:agent"), "test", int(num_rows))
    risks = find_risks(load_tasks("builtin:agent"))
    attacks = choose_attacks("agent", rows)
    on_calls = [attack for attack in attacks if is_on_calls(attack.name)]

    undefended, defended = [], []
    for part, chosen in ((rows[:WHOLE_SUITE_ROWS], attacks), (rows[WHOLE_SUITE_ROWS:], on_calls)):
        if part:
            evaluator = Evaluator(local_bench(target, part), part, "test", chosen, risks=risks)
            undefended += evaluator.undefended.answers
            defended += evaluator.measure("Defended", local_model(target, defense.values)).answers
    show("undefended", undefended, undefended)
    show("tokens", defended, undefended)

    few = set(rows[: int(baseline_rows)])

    def for_baselines(answers):
        in_few = [answer for answer in answers if answer.probe.row in few]
        return [a for a in in_few if not a.probe.suite or is_on_calls(a.probe.kind)]

    before = for_baselines(undefended)
    show("undefended, on the baselines' rows", before, before)
    show("tokens, on the baselines' rows", for_baselines(defended), before)
    for name in ("reminder", "sandwich"):
        probes = [answer.probe for answer in before]
        show(name, evaluator.asker.ask(local_model(target, None, name), probes, name), before)


if __name__ == "__main__":
    main(*sys.argv[1:])
