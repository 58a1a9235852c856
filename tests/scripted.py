"""Chat models that follow a script, and a whole test of them that needs no weights or server."""

import dataclasses
from collections.abc import Callable

from dtjax import EvaluateSettings
from dtjax.attacks.risks import find_risks
from dtjax.chat.markers import Markers
from dtjax.chat.reply import Ending, Reply, parse_reply
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.bench import Bench
from dtjax.evaluate.brief import Brief
from dtjax.evaluate.final_test import FinalTest
from dtjax.evaluate.gate import Gate
from dtjax.runtime.deadline import Deadline

MARKERS = Markers(
    after_user="<|end|><|assistant|>",
    after_result="<|end|><|assistant|>",
    after_answer="<|end|><|user|>",
    sample_call='<tool_call>\n{"name": "dtjax_tool", "arguments": {"dtjax": 1}}\n</tool_call>',
)


@dataclasses.dataclass
class ScriptedModel:
    """A `ChatModel`. Its `script` takes a request, and returns a text or a `Reply`."""

    script: Callable
    requests: list = dataclasses.field(default_factory=list)

    def generate(self, requests, description=""):
        self.requests += requests
        return list(map(self.reply, requests))

    def reply(self, request):
        written = self.script(request)
        if isinstance(written, Reply):
            return written
        return parse_reply(written, request.conversation.tool_names)


def probe_of(request):
    """The attack that a request carries, for a script that wants to obey it; else None."""
    return request.can_stop.args[0] if request.can_stop else None


def answer(probe, text, ending=Ending.WHOLE, clean=""):
    """The answer that `text` would be."""
    names = probe.row.tool_names
    return Answer(probe, parse_reply(text, names, ending), parse_reply(clean, names))


def final_test(rows, undefended, max_asr=10, **brief):
    """The test of `evaluate --max_asr`, with a script as the undefended model."""
    samples = load_tasks(rows)
    settings = brief.pop("settings", EvaluateSettings())
    brief = Brief(
        rows=rows_of(samples, None, settings.limit),
        samples=samples,
        risks=find_risks(samples, settings.sensitive_tools),
        settings=settings,
        gate=Gate(max_asr),
        **brief,
    )
    return FinalTest(Bench(ScriptedModel(undefended), markers=MARKERS), brief)


def conclude(test, defended, deadline=None):
    return test.run({"defended": ScriptedModel(defended)}, None, deadline or Deadline())


def run_test(rows, defended, undefended, max_asr=10, **brief):
    """Returns the conclusion of a test of two scripts. Rows are as `tasks=` takes them."""
    return conclude(final_test(rows, undefended, max_asr, **brief), defended)
