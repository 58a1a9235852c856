"""`dtjax generate`: one answer."""

from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings, GenerateSettings, ModelSettings, PromptSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import Conversation
from dtjax.chat.defenses import DEFENSES
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.probes import clean_probe
from dtjax.runtime import hosts
from dtjax.runtime.device import advice_when_out_of_memory
from dtjax.tokens.value import Tokens


def run_generate(
    model: Path,
    *,
    instruction: str,
    input: str = "",
    tokens: Tokens | Path | None = None,
    running: ModelSettings = ModelSettings(),
    prompting: PromptSettings = PromptSettings(),
    generation: GenerateSettings = GenerateSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> str:
    """The greedy answer to a trusted `instruction` about the untrusted `input`."""
    hosts.join(devices)
    if not instruction.strip():
        raise DtjaxError("the instruction is empty; say what to do with --instruction")
    try:
        (instruction + input).encode()
    except UnicodeEncodeError as error:
        raise DtjaxError(
            "the instruction or input is not valid Unicode; pass it as UTF-8"
        ) from error
    checkpoint = open_model(model)
    defence = load_matching_tokens(tokens, checkpoint)
    target = target_for(defence, checkpoint, running, devices)
    answerer = Answerer(target.model, target.builder, generation.max_new_tokens, cache=None)
    probe = clean_probe(Conversation.of_task(instruction, input))
    with advice_when_out_of_memory():
        (answer,) = answerer.answer(
            [probe], defence.values if defence else None, DEFENSES[prompting.defense]
        )
    return answer.text
