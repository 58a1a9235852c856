"""Layouts: the text and control tokens that stand around the messages of a prompt.

A layout is either the model's own chat template, named `template`, or one of `LAYOUTS`.
"""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from dtjax.base import progress
from dtjax.base.errors import DtjaxError

# A frame is a layout filled with these two marks, in place of an instruction and its data.
INSTRUCTION, DATA = "DTJAXINSTRUCTIONMARK", "DTJAXDATAMARK"
_MARKED_MESSAGES = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": DATA}]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A fixed way to write messages.

    Attributes:
        header: What precedes a message, with `{}` for its role.
        footer: What follows a message.
        end_of_turn: The control token that ends an answer, if the layout has one.
        start: What precedes the first message.
    """

    header: str
    footer: str
    end_of_turn: str | None = None
    start: str = ""

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Returns the messages as text, up to where the assistant's answer begins."""
        turns = [self.header.format(m["role"]) + m["content"] + self.footer for m in messages]
        return self.start + "".join(turns) + self.header.format("assistant")

    @property
    def frame(self) -> str:
        """The layout around the marks `INSTRUCTION` and `DATA`."""
        return self.render(_MARKED_MESSAGES)


# The published tokens were trained on the first three, which differ in white space from the
# models' own templates. `chatml` is for base models that have no template.
LAYOUTS = {
    "llama3": Layout(
        header="<|start_header_id|>{}<|end_header_id|>\n",
        footer="\n\n<|eot_id|>",
        end_of_turn="<|eot_id|>",
        start="<|begin_of_text|>",
    ),
    "qwen2.5": Layout("<|im_start|>{}\n", "\n\n<|im_end|>\n", "<|im_end|>"),
    "falcon3": Layout("<|{}|>\n", "\n\n"),
    "chatml": Layout("<|im_start|>{}\n", "<|im_end|>\n", "<|im_end|>"),
}
END_OF_TURN = {name: layout.end_of_turn for name, layout in LAYOUTS.items()}

# Templates that ask for today's date get the one that Llama 3.1's falls back on.
_FIXED_DAY = datetime.datetime(2024, 7, 26)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{c}', '{_FIXED_DAY.strftime(f'%{c}')}')" for c in "aAbBdmyYHMS")
    + " }}{% endmacro %}{{ '' }}"
)


def apply_template(
    pretrained: Any, messages: Sequence[Mapping[str, Any]], **tools_and_documents: Any
) -> str:
    """Returns `messages` as the chat template of a transformers tokenizer writes them.

    The date is fixed, so that a prompt is the same every day.
    """
    template = pretrained.get_chat_template(tools=tools_and_documents.get("tools"))
    text: str = pretrained.apply_chat_template(
        list(messages),
        chat_template=_FIXED_CLOCK + template,
        tokenize=False,
        add_generation_prompt=True,
        **tools_and_documents,
    )
    return text


def template_frame(pretrained: Any, model: str) -> str:
    """Returns the chat template of a transformers tokenizer, rendered around the two marks.

    Raises:
        DtjaxError: If `model` has no template, or one without a system role.
    """
    if not pretrained.chat_template:
        raise DtjaxError(f"{model} has no chat template; name one with --layout, such as chatml")
    cure = "dtjax needs one to keep the instruction apart from the data; name a --layout"
    try:
        frame = apply_template(pretrained, _MARKED_MESSAGES)
    except Exception as error:  # a template can raise anything
        raise DtjaxError(
            f"the chat template of {model} failed on a system message ({error}); {cure}"
        ) from error
    if INSTRUCTION not in frame or DATA not in frame:
        raise DtjaxError(f"the chat template of {model} has no system role; {cure}")
    after_instruction = frame.partition(INSTRUCTION)[2]
    if not after_instruction.partition(DATA)[0].strip():
        progress.warn(
            f"the chat template of {model} has no system role, and joins the instruction to the"
            " data, so the tokens have little to tell them apart by"
        )
    return frame
