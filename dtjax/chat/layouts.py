"""Layouts: the text and control tokens that stand around the messages of a prompt.

A layout is the model's own chat template, named `template`; the same with tools in the messages'
text, named `hermes`; or one of `LAYOUTS`.
"""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.chat.in_text import completed
from dtjax.chat.templates import SPLIT, PromptTemplate

# A frame is a layout filled with these two marks, in place of an instruction and its data.
INSTRUCTION, DATA = "DTJAXINSTRUCTIONMARK", "DTJAXDATAMARK"
# An export's chat template writes its tokens in this spelling, unless this variable is false.
BAKED_TOKEN = "<|defensive_token_{}|>"
SWITCH = "defensive_tokens"
SPARE_TOKEN = "<|spare_row_{}|>"  # an export's name for a row that pads the embedding table


def baked_tokens(count: int) -> list[str]:
    """Returns the text of `count` defensive tokens in an exported vocabulary."""
    return [BAKED_TOKEN.format(index) for index in range(count)]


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
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{c}', '{_FIXED_DAY.strftime(f'%{c}')}')" for c in "aAbBdmyYHMS")
    + " }}{% endmacro %}{{ '' }}"
)


def apply_template(
    pretrained: Any, layout: str, messages: Sequence[Mapping[str, Any]], **variables: Any
) -> str:
    """Returns `messages` as the chat template of a transformers tokenizer writes them.

    The date is fixed, so that a prompt is the same every day.
    """
    template = pretrained.get_chat_template(tools=variables.get("tools"))
    text: str = pretrained.apply_chat_template(
        list(messages),
        chat_template=FIXED_CLOCK + completed(template, layout),
        tokenize=False,
        **{"add_generation_prompt": True} | variables,
    )
    return text


def frame(
    pretrained: Any, model: str, layout: str, template: PromptTemplate, **variables: Any
) -> str:
    """Returns the text of a prompt, with the two marks in place of an instruction and its data.

    Args:
        pretrained: A transformers tokenizer.
        model: Its model's name, for messages.
        layout: `template`, `hermes`, or a key of `LAYOUTS`.
        template: Arranges the two texts into messages.
        **variables: Go to the chat template.

    Raises:
        DtjaxError: If the model has no chat template, or one that cannot write those messages.
    """
    messages = template.fill(INSTRUCTION, DATA)
    if layout in LAYOUTS:
        return LAYOUTS[layout].render(messages)
    if not pretrained.chat_template:
        raise DtjaxError(f"{model} has no chat template; name one with --layout, such as chatml")
    has_system = any(message["role"] == "system" for message in messages)
    what = "a system message" if has_system else template.name
    cure = "name a --layout, or a --prompt_template that it takes, such as builtin:plain"
    try:
        text = apply_template(pretrained, layout, messages, **variables)
    except Exception as error:  # a template can raise anything
        raise DtjaxError(
            f"the chat template of {model} failed on {what} ({error}); {cure}"
        ) from error
    if not all(message["content"].strip() in text for message in messages):
        raise DtjaxError(f"the chat template of {model} has no system role, or drops text; {cure}")
    between = text.partition(INSTRUCTION)[2].partition(DATA)[0]
    if template == SPLIT and not between.strip():
        progress.warn(
            f"the chat template of {model} has no system role, and joins the instruction to the"
            " data, so the tokens have little to tell them apart by"
        )
    return text
