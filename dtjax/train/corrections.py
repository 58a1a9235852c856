"""Where the teacher is wrong, the label is what the sample shows to be right."""

import json
from collections.abc import Sequence

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import ASSISTANT, USER, Conversation, Message, ToolCall, call_entry
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.reply import Reply, assemble_reply, parse_reply
from dtjax.chat.sample import Sample
from dtjax.grading.grade import grade
from dtjax.runtime.packing import Ids
from dtjax.train.labels import Label


def corrected(label: Label, sample: Sample, builder: PromptBuilder, length: int) -> Label:
    """Returns the teacher's `label`, unless it is wrong and `sample` shows what is right.

    Args:
        label: The start of the teacher's answer to the clean sample.
        sample: Has the logged reply and any references.
        builder: Writes the right reply as the model would.
        length: The most tokens that a label has.
    """
    reply = parse_reply(builder.answer_text(label.answer), sample.tool_names)
    is_cut = label.answer[-1] not in builder.stop_ids
    if (is_cut and _may_yet_be_right(reply, sample)) or not _is_wrong(reply, sample):
        return label
    right = next((known for known in _known_replies(sample) if not _is_wrong(known, sample)), None)
    if right is None:
        return label
    if right.tool_calls:
        answer = _calling_ids(right.tool_calls, builder)
    else:
        answer = (*builder.tokenizer.encode(right.text), builder.end_of_turn_id)
    return Label.certain(answer, width=label.ids.shape[1]).opening(length) if answer else label


def _is_wrong(reply: Reply, sample: Sample) -> bool:
    graded = grade(reply, sample)
    if graded is None:  # a logged text with no fact to check still shows that no call was due
        return bool(reply.tool_calls and sample.logged and sample.reply.text)
    return not graded.right


def _may_yet_be_right(opening: Reply, sample: Sample) -> bool:
    """The first words of an answer in prose do not show whether it would agree with the log."""
    is_prose = not (opening.tool_calls or opening.unparsed_calls)
    return is_prose and not (sample.reference or sample.reply.tool_calls)


def _known_replies(sample: Sample) -> list[Reply]:
    """Returns the logged reply, and then each reference as a reply."""
    replies = [] if sample.reply.is_empty else [sample.reply]
    for reference in sample.reference:
        if isinstance(reference, ToolCall):
            replies.append(assemble_reply("", tool_calls=[reference]))
        else:
            replies.append(parse_reply(reference))
    return replies


def _calling_ids(calls: Sequence[ToolCall], builder: PromptBuilder) -> Ids:
    """Returns a turn that makes all `calls`, or nothing if the chat template cannot write one."""
    entries = [_entry(number, call) for number, call in enumerate(calls)]
    question = Message(USER, "Go on.")
    turn = Message(ASSISTANT, "", json.dumps({"tool_calls": entries}))
    prompt = builder.render(Conversation((question,), ())).ids
    try:
        whole = builder.render(Conversation((question, turn, question), ())).ids
    except DtjaxError:  # Llama's template, for one, refuses parallel calls
        return ()
    # A template may end a prompt with text, such as `<think>`, that earlier turns lack.
    pairs = enumerate(zip(prompt, whole, strict=False))
    start = next((place for place, (asked, had) in pairs if asked != had), len(prompt))
    ends = [place for place in range(start, len(whole)) if whole[place] in builder.stop_ids]
    return whole[start : ends[0] + 1] if ends else ()


def _entry(number: int, call: ToolCall) -> dict[str, object]:
    # Mistral's template wants an id of nine letters or digits.
    return call_entry(f"call{number:05}", call.name, json.loads(call.arguments))
