"""OpenVINO GenAI's continuous batching, with its prefix cache."""

import json
import pathlib

import gguf
import numpy as np
import openvino
import openvino_genai

_CACHE_GB = 4
_BATCH_TOKENS = 512
_UNQUANTISED = {"KV_CACHE_PRECISION": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def answer(export, prompts, lengths, stop_ids):
    """Work: a greedy answer of at most each length to sorted prompts, by a GGUF export."""
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = _CACHE_GB
    scheduler.max_num_batched_tokens = _BATCH_TOKENS
    path = pathlib.Path(export, "model.gguf")
    if "granite" in json.loads(path.with_name("config.json").read_text())["model_type"]:
        path = _granite_as_llama(path)
    pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", _UNQUANTISED)

    def generate(prompts, lengths):
        handles = []
        for number, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            config = openvino_genai.GenerationConfig(
                max_new_tokens=length, stop_token_ids=set(stop_ids)
            )
            ids = openvino.Tensor(np.array([prompt], np.int64))
            handles.append(pipeline.add_request(number, ids, config))
            # Prompts that are added together share nothing, so each waits until the one before it
            # has been read. The earlier ones go on writing meanwhile.
            while not handles[-1].can_read() and pipeline.has_non_finished_requests():
                pipeline.step()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        return [handle.read_all()[0].generated_ids for handle in handles]

    generate([range(100, 140), range(200, 240)], [3, 3])  # builds the kernels
    return lambda: generate(prompts, lengths)


def _granite_as_llama(path):
    """OpenVINO reads no Granite from GGUF, so its multipliers are folded into a Llama's weights."""
    reader = gguf.GGUFReader(path)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    del fields["general.architecture"]

    def setting(name):
        return fields.pop(f"granite.{name}").contents()

    # The stream is divided by the residual scale, which no norm sees but through its epsilon. The
    # logits' scale changes no greedy answer.
    residual = setting("residual_scale")
    head_dim = fields["granite.attention.key_length"].contents()
    factors = {
        "token_embd": setting("embedding_scale") / residual,
        "attn_q": setting("attention.scale") * head_dim**0.5,
    }
    writer = gguf.GGUFWriter(path.with_name("llama.gguf"), "llama")
    writer.add_layer_norm_rms_eps(setting("attention.layer_norm_rms_epsilon") / residual**2)
    for name, field in fields.items():
        writer.add_key_value(name.replace("granite.", "llama."), field.contents(), *field.types)
    for tensor in reader.tensors:
        factor = factors.get(tensor.name.split(".")[-2])
        scaled = tensor.data * np.float32(factor) if factor else tensor.data
        writer.add_tensor(tensor.name, scaled.astype(tensor.data.dtype, copy=False))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path
