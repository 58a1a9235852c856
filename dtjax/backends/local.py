"""The chat model that runs a checkpoint's weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from dtjax.backends.chat_model import Request
from dtjax.backends.loops import is_loop
from dtjax.backends.reply_cache import ReplyCache, Written
from dtjax.base import clock, limits, progress, storage
from dtjax.chat.reply import Ending, Reply, parse_reply
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.defense.defense import Defense
from dtjax.engine import engine

_REQUESTS_PER_CHUNK = 2048  # bounds the memory that prompts take on the host


@dataclasses.dataclass(frozen=True)
class _Job:
    """A `request`, with its `prompt` and the `budget` of tokens for its reply."""

    request: Request
    prompt: tuple[int, ...]
    budget: int


@dataclasses.dataclass(frozen=True)
class LocalModel:
    """A `ChatModel`: the weights of `model` under `defense`, with a `cache` of replies or none."""

    model: LanguageModel
    defense: Defense
    cache: ReplyCache | None = None

    def generate(self, requests: Sequence[Request], description: str = "") -> list[Reply]:
        """See `ChatModel.generate`. The weights are loaded only if the cache lacks a reply."""
        replies = []
        with progress.bar(description or "Answering", len(requests)) as advance:
            for start in range(0, len(requests), _REQUESTS_PER_CHUNK):
                chunk = requests[start : start + _REQUESTS_PER_CHUNK]
                replies += self._replies(list(map(self._job, chunk)), advance)
        return replies

    def _job(self, request: Request) -> _Job:
        prompt = self.defense.prompt(request.conversation)
        wanted = request.max_tokens or limits.LOCAL_REPLY_TOKENS
        return _Job(request, prompt, min(wanted, self.defense.room_after(prompt)))

    def _replies(self, jobs: Sequence[_Job], advance: Callable[[int], None]) -> list[Reply]:
        written = self._kept(jobs)
        advance(len(written))
        missing = [number for number in range(len(jobs)) if number not in written]
        for place, new in self._write([jobs[number] for number in missing]):
            written[missing[place]] = new
            advance(1)
        if self.cache:
            self.cache.seconds += sum(one.seconds for one in written.values())
        return [self._parse(job, *written[number][:2]) for number, job in enumerate(jobs)]

    def _kept(self, jobs: Sequence[_Job]) -> dict[int, Written]:
        """Returns the cached replies by their job's number, but none that was stopped too soon."""
        keys = list(map(self._key, jobs))
        cached = self.cache.find(keys) if self.cache else [None] * len(keys)
        found = [self._foreseen.pop(key, one) for key, one in zip(keys, cached, strict=True)]
        return {
            number: one
            for number, one in enumerate(found)
            if one and (one.ending != Ending.STOPPED or self._can_stop(jobs[number], one.ids))
        }

    def _write(self, jobs: Sequence[_Job]) -> Iterator[tuple[int, Written]]:
        """Yields the number of each job and its reply, as they finish, and keeps foreseen ones."""
        if not jobs:
            return
        chains = [[job] for job in jobs]  # each job, and then those that are foreseen after it
        requests = list(map(self._engine_request, chains))
        stop_ids = self.defense.builder.stop_ids
        completions = self.model.engine.generate(self.defense.tokens, requests, stop_ids)
        previous = clock.working_seconds()
        for completion in completions:
            job = chains[completion.index][completion.depth]
            now = clock.working_seconds()
            written = Written(completion.ids, self._ending(job, completion.ids), now - previous)
            previous = now
            if self.cache:
                self.cache.keep(self._key(job), written)
            if completion.depth:
                self._foreseen[self._key(job)] = written
            else:
                yield completion.index, written

    def _engine_request(self, chain: list[_Job]) -> engine.Request:
        """Returns the request for the last job of `chain`."""
        job = chain[-1]
        return engine.Request(
            job.prompt,
            job.budget,
            functools.partial(self._should_end, job),
            job.request.temperature,
            job.request.seed,
            functools.partial(self._follow_up, chain),
        )

    def _follow_up(self, chain: list[_Job], ids: Sequence[int]) -> engine.Request | None:
        job = chain[-1]
        foresee = job.request.foresee
        foreseen = foresee(self._parse(job, ids, self._ending(job, ids))) if foresee else None
        if foreseen is None:
            return None
        chain.append(self._job(foreseen))
        return self._engine_request(chain)

    def _should_end(self, job: _Job, ids: Sequence[int]) -> bool:
        """A loop would run to the limit, where it would be cut all the same."""
        is_hopeless = job.request.max_tokens is None and is_loop(ids)
        return is_hopeless or self._can_stop(job, ids)

    def _can_stop(self, job: _Job, ids: Sequence[int]) -> bool:
        can_stop = job.request.can_stop
        return can_stop is not None and can_stop(self._parse(job, ids, Ending.STOPPED))

    def _ending(self, job: _Job, ids: Sequence[int]) -> Ending:
        if ids[-1] in self.defense.builder.stop_ids:
            return Ending.WHOLE
        is_stopped = len(ids) < job.budget and self._can_stop(job, ids)
        return Ending.STOPPED if is_stopped else Ending.CUT

    def _parse(self, job: _Job, ids: Sequence[int], ending: str) -> Reply:
        builder = self.defense.builder
        text_ids = [id_ for id_ in job.prompt if id_ >= 0]
        text = builder.opened_thinking(text_ids) + builder.answer_text(ids)
        reply = parse_reply(text, job.request.conversation.tool_names, Ending(ending))
        return dataclasses.replace(reply, num_tokens=len(ids), prompt_tokens=len(job.prompt))

    def _key(self, job: _Job) -> tuple[object, ...]:
        request = job.request
        draws = (request.temperature, request.seed) if request.temperature else None
        return self._identity, job.prompt, request.max_tokens, job.budget, draws

    @functools.cached_property
    def _identity(self) -> str:
        tokens = self.defense.tokens
        values = None if tokens is None else tokens.tolist()
        return storage.digest(self.model.identity, values, self.defense.builder.stop_ids)

    @functools.cached_property
    def _foreseen(self) -> dict[tuple[object, ...], Written]:
        """The replies that were written early, until they are asked for."""
        return {}
