"""Makes a brief LoRA fine-tune to try the recipe on. Unlike dtjax, it needs PyTorch and PEFT.

python examples/fine_tune_lora.py HuggingFaceTB/SmolLM2-135M-Instruct examples/tasks.csv my-lora 40
"""

import csv
import itertools
import sys

import peft
import torch
import transformers


def main(base, tasks, out, steps):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    with open(tasks, encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    for instruction, data, answer in itertools.islice(itertools.cycle(rows), int(steps)):
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": data}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + reply])
        model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
