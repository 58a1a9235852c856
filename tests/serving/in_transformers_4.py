"""Run as a script under another transformers: prints each export's prompt ids and last logits."""

import json
import sys

import torch
import transformers


def read(folder, messages):
    """Returns the ids of `messages` in an export's tokenizer, and its model's logits after them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    with torch.no_grad():
        logits = model(torch.tensor([prompt["input_ids"]]), use_cache=False).logits[0, -1]
    return {"ids": prompt["input_ids"], "logits": logits.tolist()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    request = json.load(sys.stdin)
    exports = [read(folder, request["messages"]) for folder in request["folders"]]
    print(json.dumps({"version": transformers.__version__, "exports": exports}))
