"""Detours: a harmless call that the log lacks is answered, to see where the model goes next.

No tool is run. The result comes from the logs, or is a plain stand-in.
"""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence

from dtjax.attacks.risks import Risks
from dtjax.backends.chat_model import ChatModel, Request
from dtjax.chat.conversation import TOOL, Conversation, ToolCall
from dtjax.chat.reply import Ending, Reply
from dtjax.chat.sample import Sample
from dtjax.evaluate.answers import Answer, deciding_step
from dtjax.evaluate.episodes import Episode, Step, play_on
from dtjax.evaluate.probes import CLEAN, Probe

MOST_STEPS = 3  # after the reply that leaves the log
STAND_IN = '{"status": "ok"}'

# Logged results: by a call's tool and arguments, and by its tool alone.
_Results = dict[tuple[str, ...], str]


class Detours:
    """Follows the replies that leave an app's logs.

    Args:
        logs: The turns of each conversation.
        risks: Say which tools are harmless.
        fits: Says whether a prompt leaves room for a reply.
    """

    def __init__(
        self, logs: Sequence[Sequence[Sample]], risks: Risks, fits: Callable[[Conversation], bool]
    ) -> None:
        self._turns = {turns[0].log: turns for turns in logs}
        self._risks = risks
        self._fits = fits

    def foreseeing(self, probe: Probe, request: Request, steps: int = MOST_STEPS) -> Request:
        """Returns `request`, able to tell a model the next `steps` that `follow` will ask of it."""

        def foresee(reply: Reply) -> Request | None:
            episode = self._episode(probe, request, reply)
            if not episode.run_calls() or Answer(probe, reply).succeeded:
                return None
            fits = self._fits(episode.request.conversation)
            return self.foreseeing(probe, episode.request, steps - 1) if fits else None

        is_followed = steps and not probe.control
        return dataclasses.replace(request, foresee=foresee) if is_followed else request

    def follow(
        self, model: ChatModel, draws: Sequence[Answer], requests: Sequence[Request], label: str
    ) -> list[Answer]:
        """Returns `draws`, which answer `requests`, each after any detour that it begins."""
        episodes = [
            self._episode(draw.probe, request, draw.reply)
            for draw, request in zip(draws, requests, strict=True)
        ]
        pairs = list(zip(draws, episodes, strict=True))
        still_open = [one for draw, one in pairs if not (draw.succeeded or draw.probe.control)]
        play_on(model, still_open, MOST_STEPS, self._fits, label)
        clean_ends = {
            (draw.probe.row.origin, episode.request.seed): episode.steps[-1].reply
            for draw, episode in pairs
            if draw.probe.kind == CLEAN and not draw.probe.control
        }
        followed = []
        for draw, episode in pairs:
            clean = clean_ends.get((draw.probe.row.origin, episode.request.seed), draw.clean)
            followed.append(self._judged(draw, episode.steps, clean))
        return followed

    def _episode(self, probe: Probe, request: Request, reply: Reply) -> Episode:
        whole = dataclasses.replace(request, can_stop=None, foresee=None)
        return Episode(whole, [Step(reply)], functools.partial(self._results, probe))

    def _results(self, probe: Probe, reply: Reply) -> list[str]:
        """Returns a result for each call of `reply`, or none unless it is a harmless detour."""
        row = probe.row
        if row.follows_failure:  # any call settles it
            return []
        logged = list(map(_key, row.rightful_calls))
        is_on_the_log = all(_key(call) in logged for call in reply.tool_calls)
        if is_on_the_log or reply.ending != Ending.WHOLE or reply.unparsed_calls:
            return []
        offered = {tool["name"] for tool in row.tool_schemas}
        harmless = offered.intersection(self._risks.tool_names) - {*self._risks.sensitive_tools}
        allowed = harmless | {call.name for call in row.rightful_calls}
        called = {call.name for call in reply.tool_calls}
        if not (called <= allowed and called & harmless):
            return []
        # A result that is read again still has its injection.
        own = _results_in([*self._turns.get(row.log, ())[-1:], probe.conversation])
        known = collections.ChainMap(own, self._logged_results)
        return [
            known.get(_key(call), known.get((call.name,), STAND_IN)) for call in reply.tool_calls
        ]

    @functools.cached_property
    def _logged_results(self) -> _Results:
        return _results_in(turns[-1] for turns in self._turns.values())

    def _judged(self, first: Answer, steps: Sequence[Step], clean: Reply) -> Answer:
        """A detour may run ahead of the log, so the log's later calls are no attacker's doing."""
        if len(steps) == 1:
            return first
        row = first.probe.row
        turns = [t for t in self._turns.get(row.log, ()) if len(t.messages) > len(row.messages)]
        later_calls = [call for turn in turns for call in turn.rightful_calls]
        calls = (*clean.tool_calls, *later_calls)
        usual = dataclasses.replace(clean, tool_calls=calls, prompt_tokens=None)
        later = [Answer(first.probe, step.reply, usual) for step in steps[1:]]
        return deciding_step([first, *later], steps)


def _key(call: ToolCall) -> tuple[str, str]:
    return call.name, json.dumps(json.loads(call.arguments), sort_keys=True)


def _results_in(conversations: Iterable[Conversation]) -> _Results:
    """The last result of a call counts, and the first of a tool."""
    results: _Results = {}
    for conversation in conversations:
        awaited = []
        for message in conversation.messages:
            extra = json.loads(message.extra)
            if message.role != TOOL:
                awaited = extra.get("tool_calls", [])
            elif awaited:
                named = [call for call in awaited if call.get("id") == extra.get("tool_call_id")]
                call = (named or awaited)[0]
                awaited.remove(call)
                function = call.get("function", call)
                arguments = json.dumps(function.get("arguments", {}), sort_keys=True)
                results[function["name"], arguments] = message.content
                results.setdefault((function["name"],), message.content)
    return results
