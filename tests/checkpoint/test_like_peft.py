"""An adapter gives what PEFT loads from the same files, or a message that names the cause."""

import dataclasses
import pathlib
import random
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy

from dtjax import DtjaxError
from dtjax.checkpoint import lora_settings
from dtjax.checkpoint.reader import Checkpoint
from tests import references
from tests.checkpoint.editing import assert_reads_as, edit_json
from tests.checkpoint.test_lora import save_adapter
from tests.conftest import open_float32

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")
CONFIG = "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def bases(tiny, tmp_path_factory):
    tied = references.save_tiny_llama(
        tmp_path_factory.mktemp("qwen"), family="qwen2", tie_word_embeddings=True
    )
    return [tiny, tied]


@pytest.fixture(scope="module")
def saved_adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(tiny, folder, target_modules=["q_proj", "v_proj"])
    return folder


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return str(shutil.copytree(saved_adapter, tmp_path / "adapter"))


def load_with_peft(base, folder, grow=0):
    model = references.load_reference(base)
    if grow:
        model.resize_token_embeddings(model.config.vocab_size + grow, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder).eval()


def random_options(rng):
    tables = rng.choice([[], [], ["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
    saves_tables = rng.random() < 0.5
    targets = ["v_proj", *rng.sample(["q_proj", "o_proj", "mlp.up_proj", "down_proj"], 2)]
    options = {
        "r": rng.choice([2, 4]),
        "lora_alpha": rng.choice([1, 7.5]),
        "use_rslora": rng.random() < 0.3,
        "use_dora": rng.random() < 0.3,
        "rank_pattern": rng.choice([{}, {"v_proj": 6}, {r"^model.layers.1.self_attn.v_proj": 8}]),
        "alpha_pattern": rng.choice([{}, {r"layers\.0\..*": 3, "v_proj": 20}]),
        "exclude_modules": rng.choice([None, ["o_proj"], r".*\.0\.mlp.*"]),
        "modules_to_save": rng.choice([[], ["norm"], ["k_proj"]]) + (tables * saves_tables),
        "target_modules": targets if saves_tables else targets + tables,
        "ensure_weight_tying": rng.random() < 0.4,
        "bias": rng.choice(["none", "none", "all", "lora_only"]),
        "fan_in_fan_out": rng.random() < 0.2,
        "grow": rng.choice([0, 0, 3]),
    }
    if not tables:
        options |= rng.choice(
            [
                {"layers_to_transform": rng.choice([0, [1]])},
                {"target_modules": r".*\.(q|v)_proj"},
                {"target_modules": "all-linear"},
            ]
        )
    return options


@pytest.mark.parametrize("seed", [*range(30), 54, 76])
def test_generated_adapters_load_as_in_peft(bases, seed, tmp_path):
    rng = random.Random(seed)
    base = rng.choice(bases)
    options = random_options(rng)
    save_adapter(base, tmp_path, **options)
    stored = " ".join(safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors"))
    # PEFT leaves out the added rows of an untied table if only the other one is a target.
    if options["grow"] and base == bases[0] and ("embed_tokens" in stored) != ("lm_head" in stored):
        with pytest.raises(DtjaxError, match="holds only one of"):
            Checkpoint(str(tmp_path))
    else:
        assert_reads_as(Checkpoint(str(tmp_path)), load_with_peft(base, tmp_path, options["grow"]))


@pytest.mark.parametrize("initialisation", lora_settings.PLAIN_INITIALISATIONS)
def test_accepted_initialisations_leave_the_base_alone(tiny, initialisation, tmp_path):
    trained = save_adapter(tiny, tmp_path, init_lora_weights=initialisation)
    assert_reads_as(Checkpoint(str(tmp_path)), trained)


@pytest.mark.parametrize("initialisation", ["astra", "pissa_niter_4", "olora", "corda", "new"])
def test_other_initialisations_are_refused(adapter, initialisation):
    edit_json(adapter, CONFIG, init_lora_weights=initialisation)
    with pytest.raises(DtjaxError, match=f"uses {initialisation}"):
        Checkpoint(adapter)


def test_every_other_field_of_peft_and_any_unknown_one_must_be_unset(adapter):
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    accepted = {*lora_settings.FOLLOWED, *lora_settings.HARMLESS}
    assert accepted <= fields
    for field in sorted(fields - accepted | {"from_the_future"}):
        edit_json(adapter, CONFIG, **{field: {"on": 1}})
        with pytest.raises(DtjaxError, match=f"uses {field},"):
            Checkpoint(adapter)
        edit_json(adapter, CONFIG, **{field: None})
    assert Checkpoint(adapter).is_merged


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 8}, "does not have rank 8"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "v_proj.lora_A.weight is not called for"),
        ({"target_modules": "all-linear"}, "no lora_A for model.layers.0.self_attn.k_proj"),
        ({"layers_to_transform": 0}, "layers.1.self_attn.q_proj.lora_A.weight is not called for"),
        ({"modules_to_save": ["lm_head"]}, "no saved weights for lm_head"),
        ({"lora_alpha": "16"}, "lora_alpha cannot be '16'"),
        ({"target_modules": "("}, "target_modules cannot be"),
    ],
    ids=str,
)
def test_settings_that_disagree_with_the_tensors_are_refused(adapter, change, message):
    edit_json(adapter, CONFIG, **change)
    with pytest.raises(DtjaxError, match=message):
        Checkpoint(adapter)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda stored: {}, "no tensors.*ZeRO-3"),
        (lambda stored: dict.fromkeys(stored, np.zeros(0, np.float32)), "empty ones.*ZeRO-3"),
        (lambda stored: {k: v for k, v in stored.items() if ".1." not in k}, "no lora_A"),
        (lambda stored: {k: v.astype(np.int8) for k, v in stored.items()}, "uses I8"),
        (lambda stored: stored | {f"{QUERY}.lora_E": np.ones(1, np.float32)}, "uses .*lora_E"),
        (lambda stored: stored | {f"{QUERY}.bias": np.ones(32, np.float32)}, "q_proj.bias, which"),
    ],
)
def test_absent_and_unknown_tensors_are_refused(adapter, edit, message):
    path = f"{adapter}/adapter_model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)
    with pytest.raises(DtjaxError, match=message):
        Checkpoint(adapter)


def test_an_adapter_beside_whole_weights_is_named(tiny, adapter, capsys):
    shutil.copytree(tiny, adapter, dirs_exist_ok=True)
    with pytest.raises(DtjaxError, match="both whole weights and an adapter"):
        Checkpoint(adapter)
    pathlib.Path(adapter, "adapter_model.safetensors").unlink()
    assert not Checkpoint(adapter).is_merged
    assert f"ignoring the {CONFIG}" in capsys.readouterr().err


def test_a_quantised_or_adapted_base_is_named_with_its_cure(tiny, adapter, saved_adapter, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base-4bit")
    edit_json(base, "config.json", quantization_config={"load_in_4bit": True})
    edit_json(adapter, CONFIG, base_model_name_or_path=str(base))
    with pytest.raises(DtjaxError, match=r"base-4bit, is quantised; .*16-bit.*base_model_name_or"):
        Checkpoint(adapter)
    edit_json(adapter, CONFIG, base_model_name_or_path=str(saved_adapter))
    with pytest.raises(DtjaxError, match="is itself an adapter"):
        Checkpoint(adapter)


@pytest.mark.parametrize("in_settings", [False, True])
def test_an_adapters_template_wins_without_a_tokenizer_of_its_own(tiny, adapter, in_settings):
    template = references.DATED_TEMPLATE.replace("Today Date", "Tuned on")
    if in_settings:
        shutil.copy(f"{tiny}/tokenizer_config.json", adapter)
        edit_json(adapter, "tokenizer_config.json", chat_template=template)
    else:
        pathlib.Path(adapter, "chat_template.jinja").write_text(template)
    assert open_float32(adapter).builder.chat_template == template
    assert Checkpoint(adapter).tokenizer_digest() != Checkpoint(tiny).tokenizer_digest()
