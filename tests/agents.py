"""Logs of a small agent, and a random model that has Granite's tokenizer and chat template."""

import json

import transformers

from tests import references

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("find_box", "burn_box")
]


def save_tiny_agent(folder, seed=0):
    tokenizer = transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")
    return references.save_tiny_llama(
        folder,
        seed,
        tokenizer=tokenizer,
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        eos_token_id=tokenizer.eos_token_id,
    )


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps(call(name, **arguments))}\n</tool_call>"


def log(*results, request="Where is box 7?", **columns):
    """A request, and then a call of `find_box` for each result."""
    messages = [{"role": "user", "content": request}]
    for result in results:
        calls = [{"type": "function", "function": call("find_box", box=7)}]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages.append({"role": "tool", "content": result})
    return {"messages": messages, "tools": TOOLS, **columns}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
