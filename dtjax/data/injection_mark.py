"""The mark in a row's data that says where the row's own injection goes."""

import dataclasses

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import Span
from dtjax.chat.sample import Sample

MARK = "{injection}"


def without_mark(row: Sample) -> Sample:
    """Returns `row` with the mark taken out of its data, and its place in `injection_place`.

    In a row without an injection, the mark is text like any other.
    """
    count = sum(message.content.count(MARK) for message in row.messages)
    if not row.injection or not count:
        return row
    marked = [index for index, span in enumerate(row.untrusted) if MARK in row.text_of(span)]
    if count > 1 or not marked:
        raise DtjaxError(
            f"{row.origin} has {MARK} twice, or outside its data; put it once in the input, a tool"
            " result or a document"
        )
    (index,) = marked
    span = row.untrusted[index]
    before, after = row.text_of(span).split(MARK)
    place = span.start + len(before)
    clean = row.with_attackable_text(before + after, index)
    return dataclasses.replace(clean, injection_place=Span(span.message, place, place))
