"""Checkpoints made with transformers, and what transformers computes on them."""

import functools
import pathlib

import tokenizers
import torch
import transformers

from dtjax.data.builtin import builtin_tasks

torch.set_num_threads(1)  # beside another test process, its threads only spin

ROOT = pathlib.Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
# What makes a two-layer model of the type granitemoehybrid a dense one.
DENSE_GRANITE = {
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,  # unused, but transformers wants it to divide the width
    "time_step_limit": None,  # unused too, and its default, infinity, is no JSON
}
LLAMA_CONTROLS = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
DATED_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{% if m.role == 'system' %}Today Date: {{ strftime_now('%d %b %Y') }}\n\n{% endif %}"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
TOOL_TEMPLATE = (
    "{{ bos_token }}{{ tools | map(attribute='function.name') | join if tools }}"
    "{{ documents | tojson if documents }}"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": '
    "{{ call.function.arguments if call.function.arguments is string"
    " else call.function.arguments | tojson }} }{% endfor %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@functools.cache
def _trained_bpe(texts):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1000,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts or [task.input for task in builtin_tasks()], trainer)
    return core.to_str()


def tiny_tokenizer(texts=None):
    """Byte-level BPE that, like Llama 3's, adds a BOS of its own."""
    core = tokenizers.Tokenizer.from_str(_trained_bpe(tuple(texts or ())))
    core.add_special_tokens(LLAMA_CONTROLS)
    core.add_tokens(["<tool_call>"])
    bos = LLAMA_CONTROLS[0]
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token="<|eot_id|>", chat_template=DATED_TEMPLATE
    )


def save_tiny_llama(
    folder, seed=0, dtype=torch.float32, tokenizer=None, family="llama", **overrides
):
    """Llama 3.1 in small: untied, sharded, grouped queries, llama3 RoPE, a padded table."""
    tokenizer = tokenizer or tiny_tokenizer()
    settings = {
        "vocab_size": 1024,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rope_parameters": dict(LLAMA3_ROPE),
        "tie_word_embeddings": False,
        "initializer_range": 0.2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.convert_tokens_to_ids(["<|end_of_text|>", "<|eot_id|>"]),
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings | overrides)
    )
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
        elif "bias" in name:
            weight.data.normal_()
    model.to(dtype).save_pretrained(folder, max_shard_size="70KB")
    tokenizer.save_pretrained(folder)
    return str(folder)


def load_reference(model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return reference.eval().requires_grad_(False)


def embed(reference, tokens, ids):
    """The `inputs_embeds` of a prompt after soft tokens, which count as rows of the table."""
    table = reference.get_input_embeddings()
    words = table(torch.tensor(ids))
    if tokens is None:
        return words
    rows = tokens if torch.is_tensor(tokens) else torch.tensor(tokens)
    return torch.cat([rows * getattr(table, "embed_scale", 1), words])


def greedy(reference, tokens, prompts, new_tokens, stop_ids):
    """Each answer's ids, up to and including its stop token."""
    rows = [embed(reference, tokens, prompt) for prompt in prompts]
    masks = [torch.ones(len(row), dtype=torch.long) for row in rows]
    inputs, mask = (
        torch.nn.utils.rnn.pad_sequence(part, batch_first=True, padding_side="left")
        for part in (rows, masks)
    )
    written = reference.generate(
        inputs_embeds=inputs,
        attention_mask=mask,
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
    )
    return [
        ids[: next((i + 1 for i, id_ in enumerate(ids) if id_ in stop_ids), None)]
        for ids in written.tolist()
    ]


def save_rotated_twin(model, folder):
    """The same function, in a residual stream turned by a random orthogonal matrix."""
    twin = load_reference(model)
    torch.manual_seed(0)
    width = twin.config.hidden_size
    turn, _ = torch.linalg.qr(torch.randn(width, width, dtype=torch.float64))

    def read_turned(norm, *linears):
        for linear in linears:
            folded = linear.weight.double() * norm.weight.double()
            linear.weight = torch.nn.Parameter((folded @ turn).float())
        norm.weight.fill_(1)

    read_turned(twin.model.norm, twin.lm_head)
    table = twin.model.embed_tokens
    table.weight = torch.nn.Parameter((table.weight.double() @ turn).float())
    for layer in twin.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        read_turned(layer.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
        read_turned(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        for linear in (attention.o_proj, mlp.down_proj):
            linear.weight.copy_(turn.T @ linear.weight.double())
    twin.config.tie_word_embeddings = False
    twin.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)
