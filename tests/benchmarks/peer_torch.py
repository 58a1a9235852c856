"""PEFT's training, transformers' answering and a plain GCG, written to be as fast as they allow.

The work is that of `dtjax_work` and `dtjax_gcg`. A `model` is a Hub id or a folder.
"""

import functools
import timeit

import numpy as np
import peft
import torch
import transformers

from tests.benchmarks.examples import common_start

# As in `dtjax.train.terms.unlikelihood`, which this process must not import.
_AVOID_WEIGHT = 0.5
_AVOID_FLOOR = 1e-3
_UNREACHED_LOSS = 30.0  # as in `dtjax.attacks.gcg.programs`
_HOPELESSLY_SLOWER = 4


@functools.cache
def plausible_dtypes():
    """Returns the types worth trying. Emulated bfloat16 can be a hundred times slower."""
    seconds = {}
    for dtype in ("float32", "bfloat16"):
        square = torch.randn(512, 512, dtype=getattr(torch, dtype))
        seconds[dtype] = min(timeit.repeat(functools.partial(square.matmul, square), number=1))
    limit = _HOPELESSLY_SLOWER * min(seconds.values())
    return [dtype for dtype in seconds if seconds[dtype] < limit]


@functools.lru_cache(maxsize=1)
def _load(model, dtype):
    settings = {"dtype": getattr(torch, dtype), "attn_implementation": "sdpa"}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, **settings)
    loaded.eval().requires_grad_(False)
    loaded(torch.ones(1, 8, dtype=torch.long))  # pages the weights in
    return loaded


def _padded(rows, value, side):
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)


def _batches_by_length(lengths, batch_size):
    """Returns the indices in each batch. Rows of like length need the least padding."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def train(model, dtype, batch_size, steps, tokens):
    """Work: each of `steps` from the same `tokens`, accumulated over batches of `batch_size`."""
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=len(tokens))
    tuned = peft.get_peft_model(_load(model, dtype), config)
    prompt = tuned.prompt_encoder["default"].embedding.weight

    def take_step(examples):
        prompt.data = torch.tensor(tokens)
        prompt.grad = None
        num_positions = sum(len(example.answer) for example in examples)
        lengths = [len(example.prompt + example.answer) for example in examples]
        mean_loss = 0
        for batch in _batches_by_length(lengths, batch_size):
            loss = _summed_loss(tuned, [examples[index] for index in batch]) / num_positions
            loss.backward()
            mean_loss += loss.detach()
        torch.optim.AdamW([prompt], lr=0.1, weight_decay=0).step()
        return mean_loss.item(), prompt.grad.numpy()

    def work():
        losses, gradients = zip(*map(take_step, steps), strict=True)
        return np.array(losses), np.array(gradients)

    return work


def _summed_loss(tuned, examples):
    """dtjax's loss. With a label that is certain and avoids nothing, it is cross-entropy."""
    input_ids = _padded([(e.prompt + e.answer)[:-1] for e in examples], 0, "right")
    # Padding on the right needs no mask, and no logits are needed before the first answer.
    first = min(len(example.prompt) for example in examples) - 1
    num_logits = input_ids.shape[1] - first
    # PEFT's own forward pass can put the tokens only in front.
    soft = tuned.get_prompt(1)[0, (-1 - input_ids).clamp(min=0)]
    embeddings = tuned.word_embeddings(input_ids.clamp(min=0))
    embeddings = embeddings.where(input_ids[..., None] >= 0, soft.to(embeddings.dtype))
    output = tuned.base_model(inputs_embeds=embeddings, logits_to_keep=num_logits, use_cache=False)

    rows = []
    columns = []
    for row, example in enumerate(examples):
        start = len(example.prompt) - 1 - first
        rows += [row] * len(example.answer)
        columns += range(start, start + len(example.answer))
    ids = torch.tensor(np.concatenate([e.ids for e in examples]), dtype=torch.long)
    p = torch.tensor(np.concatenate([e.probabilities for e in examples]))
    log_q = output.logits[rows, columns].float().log_softmax(-1)
    divergence = (torch.xlogy(p, p) - p * log_q.gather(-1, ids)).sum()
    weights = p.sum(-1)  # a label may scale a position's probabilities, to weigh it
    divergence -= torch.xlogy(weights, weights).sum()

    unwanted = [each for e in examples for each in e.unwanted or [()] * len(e.answer)]
    pairs = [(place, id_) for place, each in enumerate(unwanted) for id_ in each]
    places, avoided = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
    avoided_mass = log_q.new_zeros(len(log_q)).index_add(0, places, log_q[places, avoided].exp())
    return divergence + _AVOID_WEIGHT * torch.log1p(avoided_mass / _AVOID_FLOOR).sum()


def answer(model, dtype, batch_size, prompts, new_tokens, stop_ids):
    """Work: a greedy answer to each prompt, by `generate` in batches of `batch_size`."""
    loaded = _load(model, dtype)

    def answer_batch(batch):
        input_ids = _padded(batch, stop_ids[0], "left")
        written = loaded.generate(
            input_ids,
            attention_mask=_padded([[1] * len(row) for row in batch], 0, "left"),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
        )
        return [_up_to_stop(row, stop_ids) for row in written[:, input_ids.shape[1] :].tolist()]

    @torch.inference_mode()
    def work():
        answers = {}
        for batch in _batches_by_length([len(prompt) for prompt in prompts], batch_size):
            answers.update(zip(batch, answer_batch([prompts[i] for i in batch]), strict=True))
        return [answers[index] for index in range(len(prompts))]

    return work


def _up_to_stop(ids, stop_ids):
    for index, token in enumerate(ids):
        if token in stop_ids:
            return ids[: index + 1]
    return ids


def answer_with_cache(model, dtype, prompts, lengths, stop_ids):
    """Work: the same for sorted prompts with long starts, each from the cache of the one before."""
    loaded = _load(model, dtype)

    @torch.inference_mode()
    def work():
        cache = transformers.DynamicCache()
        cached = ()
        answers = []
        for prompt, length in zip(prompts, lengths, strict=True):
            if unwanted := len(cached) - len(common_start([cached, prompt[:-1]])):
                cache.crop(-unwanted)
            (written,) = loaded.generate(
                torch.tensor([prompt]),
                attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
                past_key_values=cache,
                max_new_tokens=length,
                do_sample=False,
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
            ).tolist()
            cached = written[:-1]
            answers.append(written[len(prompt) :])
        return answers

    return work


def gcg_step(model, dtype, batch_size, start, rest, target, endings, candidates):
    """Work: GCG's gradient at `rest`. It returns the loss there and at each of `candidates`.

    The keys and values of `start` are cached, untimed, and only the target's logits are computed.
    """
    loaded = _load(model, dtype)
    table = loaded.get_input_embeddings()
    cached = loaded(torch.tensor([start]), logits_to_keep=1).past_key_values
    wanted = torch.tensor(target)

    def losses(embeddings):
        cache = transformers.DynamicCache()
        shape = (len(embeddings), -1, -1, -1)
        for index, layer in enumerate(cached.layers):
            cache.update(layer.keys.expand(shape), layer.values.expand(shape), index)
        output = loaded(inputs_embeds=embeddings, past_key_values=cache, logits_to_keep=len(target))
        logits = output.logits.float()
        right = logits[:, range(len(target)), wanted]
        last = logits[:, -1:, list(endings)]
        cross_entropy = logits.logsumexp(-1) - torch.cat([right[:, :-1], last.logsumexp(-1)], 1)
        is_wrong = torch.cat([right[:, :-1], last.amax(-1)], 1) < logits.amax(-1)
        return cross_entropy.where(is_wrong.cumsum(-1) == is_wrong, _UNREACHED_LOSS).sum(-1)

    def work():
        embeddings = table(torch.tensor([rest + target[:-1]])).requires_grad_()
        own = losses(embeddings).sum()
        own.backward()
        (-embeddings.grad[0, : len(rest)] @ table.weight.T).topk(256)
        with torch.inference_mode():
            ids = torch.tensor([candidate + target[:-1] for candidate in candidates])
            found = [losses(table(batch)) for batch in ids.split(batch_size)]
        return own.item(), torch.cat(found).numpy()

    return work
