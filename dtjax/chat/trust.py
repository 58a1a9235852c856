"""Trust policies: which messages of a conversation are obeyed, and which are data.

Tool results, documents and a task's input are data under both policies. Under `user`, so is the
last user message of a log. Under `tools`, system and user messages are obeyed.
"""

import dataclasses
from collections.abc import Iterable

from dtjax.chat.conversation import DATA_ROLES, USER, Span
from dtjax.chat.sample import Sample

USER_POLICY, TOOLS_POLICY = "user", "tools"
EXPORT_KEY = "dtjax_trust"  # where an export's tokenizer_config.json records its policy


def policy_for(rows: Iterable[Sample]) -> str:
    """Returns the policy that suits `rows`: `tools` if any has a tool result or a document."""
    return TOOLS_POLICY if any(row.has_retrieved_data for row in rows) else USER_POLICY


def under_policy(row: Sample, policy: str) -> Sample:
    """Returns `row` with the untrusted spans of `policy`. Only a log's spans can change."""
    if not row.logged:
        return row
    roles = [message.role for message in row.messages]
    data = {index for index, role in enumerate(roles) if role in DATA_ROLES}
    if policy == USER_POLICY:
        data.add(max(index for index, role in enumerate(roles) if role == USER))
    spans = [Span(index, 0, len(row.messages[index].content)) for index in sorted(data)]
    return dataclasses.replace(row, untrusted=tuple(spans))
