"""The job of testing a server, which must also prove what it did with the prompts."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence

from dtjax.backends.prompt_view import PromptView
from dtjax.backends.served import ServedModel
from dtjax.backends.server import Server
from dtjax.base import progress
from dtjax.base.results import Finding, Severity
from dtjax.chat.rendering import PromptBuilder
from dtjax.evaluate import served_checks, token_counts
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.conclusion import Conclusion
from dtjax.evaluate.id_check import check_documents, check_ids, has_documents
from dtjax.jobs.testing import TestJob
from dtjax.runs.folder import RunFolder, open_run


@dataclasses.dataclass
class ServedJob(TestJob):
    """The test of a server.

    Attributes:
        defended: The server with its tokens.
        undefended: The same switched off, or another server. None if an earlier run stands in.
        view: Shows the server's ids, if it can.
        builder: Renders the export's prompts, if the user gave its folder.
        placement: Where the tokens stand, if that is known.
    """

    defended: ServedModel
    undefended: ServedModel | None
    view: PromptView | None
    builder: PromptBuilder | None
    placement: str | None

    @contextlib.contextmanager
    def open_run(self) -> Iterator[RunFolder]:
        """Claims a run folder, which keeps the replies until the test has a verdict."""
        arguments = self.arguments
        name = f"{arguments.command}-served-{os.path.basename(self.model.name)}"
        out = arguments.out or os.path.join("runs", name)
        with open_run(out, arguments.command, self.model, inputs=arguments.inputs) as folder:
            self.defended.journal.open(folder.path, self._servers)
            yield folder
            self.defended.journal.close()

    def run(self, folder: RunFolder) -> Conclusion:
        """Checks the server's prompts, asks both sides, and returns the verdict."""
        with folder.stage("test"):
            checked, found = self.check_prompts()
            for finding in found:
                progress.warn(finding.text)
            self.test.warnings += found
            conclusion = self.test.run(
                self.models, folder.stages, self.deadline, self._check_replies
            )
        conclusion.fields["checked_prompts"] = checked
        return conclusion

    def check_prompts(self) -> tuple[int, list[Finding]]:
        """Returns how many prompts were checked id by id, and what the ids and counts show."""
        probes = self.test.evaluator.planned_probes
        checked, found = check_ids(self.view, self.defended.app, self.builder, probes)
        tokens = self.test.brief.tokens
        count = len(tokens.values) if tokens else None
        question = token_counts.short_question(self.placement, [probe.row for probe in probes])
        if not any(finding.code == served_checks.TOKENS_MISSING for finding in found):
            found += token_counts.about_tokens(
                question, self.defended, self.undefended, self.builder, count, bool(checked)
            )
        found += token_counts.about_room(self.defended, [probe.conversation for probe in probes])
        if not checked and any(map(has_documents, probes)):
            found += check_documents(self.defended)
        markers = self.test.evaluator.bench.markers
        if not markers.after_answer and any(probe.row.is_agentic for probe in probes):
            message = "The model's role markers are not known, so no attack forged them"
            cure = "give the export's folder as --model"
            found.append(Finding("markers_unknown", Severity.NOTE, message, cure))
        return checked, found

    def _check_replies(
        self, defended: Sequence[Answer], undefended: Sequence[Answer]
    ) -> Iterator[Finding]:
        codes = {finding.code for finding in self.test.warnings}
        if token_counts.PROMPT_CUT not in codes:
            # Without its tokens, a prompt with many results would only seem to be cut.
            builder = None if served_checks.TOKENS_MISSING in codes else self.builder
            yield from token_counts.about_lengths(defended, self.defended, builder)
        yield from served_checks.about_likeness(defended, undefended)
        yield from served_checks.about_reuse(self.defended.journal.reused)
        yield from served_checks.about_fields(self.defended.server.refused_fields)

    @property
    def _servers(self) -> list[Server]:
        sides = filter(None, (self.defended, self.undefended))
        return list({side.server.url: side.server for side in sides}.values())
