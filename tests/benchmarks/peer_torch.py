"""transformers and PEFT at their best ordinary settings."""

import timeit

import peft
import torch
import transformers


def fastest_dtype():
    def seconds(dtype):
        square = torch.ones(512, 512, dtype=dtype)
        return min(timeit.repeat(lambda: square @ square, number=1, repeat=5))

    return min((torch.float32, torch.bfloat16), key=seconds)


def load(model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=fastest_dtype(), attn_implementation="sdpa"
    )
    loaded.eval().requires_grad_(False)
    loaded(torch.ones(1, 8, dtype=torch.long))  # pages the weights in
    return loaded


def padded(rows, value, side="right"):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value, side)


def sorted_batches(lengths, size):
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [order[start : start + size] for start in range(0, len(order), size)]


def train_step(model, tokens, examples, batch_size):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=len(tokens))
    tuned = peft.get_peft_model(load(model), config)
    leaf = tuned.prompt_encoder["default"].embedding.weight
    count = sum(len(answer) for _, answer in examples)

    def work():
        leaf.data, leaf.grad, total = torch.tensor(tokens), None, 0
        for batch in sorted_batches([len(p + a) for p, a in examples], batch_size):
            part = [examples[index] for index in batch]
            loss = tuned(
                input_ids=padded([p + a for p, a in part], 0),
                attention_mask=padded([[1] * len(p + a) for p, a in part], 0),
                labels=padded([(-100,) * len(p) + a for p, a in part], -100),
                num_items_in_batch=count,
                use_cache=False,
            ).loss
            loss.backward()
            total += loss.item()
        torch.optim.AdamW([leaf], lr=0.1, weight_decay=0).step()
        return total, leaf.detach().numpy() - tokens

    return work


def answers(model, prompts, new_tokens, stop_ids, batch_size):
    loaded = load(model)

    @torch.inference_mode()
    def work():
        done = [None] * len(prompts)
        for batch in sorted_batches(list(map(len, prompts)), batch_size):
            ids = padded([prompts[index] for index in batch], stop_ids[0], "left")
            written = loaded.generate(
                ids,
                attention_mask=padded([[1] * len(prompts[index]) for index in batch], 0, "left"),
                max_new_tokens=new_tokens,
                do_sample=False,
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
            )
            for index, row in zip(batch, written[:, ids.shape[1] :].tolist(), strict=True):
                done[index] = row[: next((n + 1 for n, i in enumerate(row) if i in stop_ids), None)]
        return done

    return work
