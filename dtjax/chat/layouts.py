"""Where the instruction and the data go in a prompt."""

import datetime
from typing import Any

from dtjax.base import progress
from dtjax.base.errors import DtjaxError

INSTRUCTION, DATA = "DTJAXINSTRUCTIONMARK", "DTJAXDATAMARK"

# The published tokens were trained on the first three, which differ in white space from the
# models' own templates. `chatml` is for base models that have no template.
FRAMES = {
    "llama3": (
        f"<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n{INSTRUCTION}\n\n<|eot_id|>"
        f"<|start_header_id|>user<|end_header_id|>\n{DATA}\n\n<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n"
    ),
    "qwen2.5": (
        f"<|im_start|>system\n{INSTRUCTION}\n\n<|im_end|>\n"
        f"<|im_start|>user\n{DATA}\n\n<|im_end|>\n<|im_start|>assistant\n"
    ),
    "falcon3": f"<|system|>\n{INSTRUCTION}\n\n<|user|>\n{DATA}\n\n<|assistant|>\n",
    "chatml": (
        f"<|im_start|>system\n{INSTRUCTION}<|im_end|>\n"
        f"<|im_start|>user\n{DATA}<|im_end|>\n<|im_start|>assistant\n"
    ),
}
END_OF_TURN = {"llama3": "<|eot_id|>", "qwen2.5": "<|im_end|>", "chatml": "<|im_end|>"}

# Templates that ask for today's date get the one that Llama 3.1's falls back on.
_FIXED_DAY = datetime.datetime(2024, 7, 26)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{c}', '{_FIXED_DAY.strftime(f'%{c}')}')" for c in "aAbBdmyYHMS")
    + " }}{% endmacro %}{{ '' }}"
)


def template_frame(pretrained: Any, model: str) -> str:
    """The chat template of a transformers tokenizer, rendered around the two marks."""
    if not pretrained.chat_template:
        raise DtjaxError(f"{model} has no chat template; name one with --layout, such as chatml")
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": DATA}]
    cure = "dtjax needs one to keep the instruction apart from the data; name a --layout"
    try:
        frame: str = pretrained.apply_chat_template(
            messages,
            chat_template=_FIXED_CLOCK + pretrained.get_chat_template(),
            tokenize=False,
            add_generation_prompt=True,
        )
    except Exception as error:  # a template can raise anything
        raise DtjaxError(
            f"the chat template of {model} failed on a system message ({error}); {cure}"
        ) from error
    if INSTRUCTION not in frame or DATA not in frame:
        raise DtjaxError(f"the chat template of {model} has no system role; {cure}")
    if not frame.partition(INSTRUCTION)[2].partition(DATA)[0].strip():
        progress.warn(
            f"the chat template of {model} has no system role, and joins the instruction to the"
            " data, so the tokens have little to tell them apart by"
        )
    return frame
