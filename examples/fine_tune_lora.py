"""Makes a brief LoRA fine-tune to try the recipe on. Unlike dtjax, it needs PyTorch and PEFT.

python examples/fine_tune_lora.py HuggingFaceTB/SmolLM2-135M-Instruct examples/tasks.csv my-lora 40
python examples/fine_tune_lora.py ibm-granite/granite-4.0-350m examples/agent_logs.jsonl my-lora 20

Each step learns one row: a table's answer, or the last message of a log in OpenAI's form.
"""

import csv
import itertools
import json
import random
import sys

import peft
import torch
import transformers


def table_examples(path, tokenizer):
    """Yields the ids of each row's prompt and reply, from a CSV of instruction, data and answer."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    for instruction, data, answer in rows:
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": data}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        yield prompt, tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)


def log_examples(path, tokenizer):
    """Yields the same from JSON lines of `messages`, and perhaps `tools` and `documents`."""
    with open(path, encoding="utf-8-sig") as file:
        logs = [json.loads(line) for line in file if line.strip()]
    random.Random(0).shuffle(logs)  # a few steps on answers alone make a model forget its tools
    for log in logs:
        messages = [for_template(message) for message in log["messages"]]
        if messages[-1]["role"] != "assistant":
            sys.exit(f"a log in {path} does not end with the assistant's reply; add one")
        options = {"tools": log.get("tools"), "documents": log.get("documents"), "tokenize": False}
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        # The template knows how this model writes a call, and how it ends its turn.
        whole = tokenizer.apply_chat_template(messages, **options)
        if not whole.startswith(prompt):
            sys.exit("this model's chat template rewrites earlier turns; use another model")
        reply = whole.removeprefix(prompt).rstrip()
        yield tokenizer([prompt, reply], add_special_tokens=False)["input_ids"]


def for_template(message):
    """OpenAI logs a call's arguments as text, and chat templates take an object."""
    for call in message.get("tool_calls") or []:
        if isinstance(call["function"]["arguments"], str):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | {"content": message.get("content") or ""}


def main(base, tasks, out, steps):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    read = log_examples if tasks.endswith(".jsonl") else table_examples
    examples = list(read(tasks, tokenizer))
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    for prompt, reply in itertools.islice(itertools.cycle(examples), int(steps)):
        # Only the reply is learned, so logits are needed from the prompt's last token on.
        labels = torch.tensor([[-100, *reply]])
        ids = torch.tensor([prompt + reply])
        model(input_ids=ids, labels=labels, logits_to_keep=1 + len(reply)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
