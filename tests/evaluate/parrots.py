"""Parrots: tiny checkpoints whose next word is looked up from the last word alone.

Their chat template ends with the data, so the data's last word decides the whole answer.
"""

import itertools

import torch
import transformers

from tests import references

ANY = None  # stands for every last word that has no entry of its own
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if not loop.first %}<|eot_id|>{% endif %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content | trim }}{% endfor %}"
)
_WIDTH = 64
CONTEXT = 384


def save_parrot(folder, answers, known_words="", context=CONTEXT):
    """Saves a model that follows each cue word with its answer. A word has one successor.

    Args:
        folder: Where to save it.
        answers: Each answer by its cue. An answer that ends in a word it has used never ends.
        known_words: More words that are each to be one token.
        context: The most tokens that it reads.
    """
    successors = {ANY: None}
    for cue, answer in answers.items():
        chain = [cue, *answer.split()]
        successors |= dict(itertools.pairwise(chain))
        successors.setdefault(chain[-1], None)
    vocabulary = [*filter(None, successors), *known_words.split()]
    tokenizer = references.tiny_tokenizer([f" {word}" for word in vocabulary])
    tokenizer.chat_template = _TEMPLATE

    def id_of(word):
        (token_id,) = tokenizer.encode(f" {word}", add_special_tokens=False)
        return token_id

    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=_WIDTH,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=context,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    layer = model.model.layers[0]
    table = model.model.embed_tokens.weight
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, model.lm_head.weight):
        weight.zero_()
    for place, (word, following) in enumerate(successors.items()):
        rows = slice(None) if word is ANY else id_of(word)
        table[rows] = torch.eye(_WIDTH)[place]
        model.lm_head.weight[id_of(following) if following else tokenizer.eos_token_id, place] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
