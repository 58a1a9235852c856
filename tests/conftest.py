import gc
import json
import os
import pathlib

import hypothesis
import jax
import numpy as np
import pytest

from dtjax import ModelSettings, Tokens
from dtjax.chat.markers import Markers
from dtjax.checkpoint.target import open_model, open_target
from dtjax.data.builtin import builtin_tasks
from dtjax.runtime.device import keep_compilations
from tests import references

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

SLOW = bool(os.environ.get("DTJAX_SLOW_TESTS"))


def choose_compiler(optimised):
    """Unoptimised, XLA's older code generator compiles many times as fast as its default."""
    jax.config.update("jax_disable_most_optimizations", not optimised)
    os.environ["XLA_FLAGS"] = (
        "--xla_flags_reset=true"  # so that they are read again for each compilation
        " --xla_cpu_parallel_codegen_split_count=1"
        f" --xla_cpu_use_fusion_emitters={str(optimised).lower()}"
    )


choose_compiler(optimised=False)


@pytest.hookimpl(tryfirst=True)  # before `-m slow` reads the marks
def pytest_collection_modifyitems(items):
    """Skips the slow tests unless they are asked for, and starts with the longest file."""
    for item in items:
        if "smol_target" in item.fixturenames:
            item.add_marker(pytest.mark.real_model)
        if item.get_closest_marker("real_model"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and not SLOW:
            item.add_marker(pytest.mark.skip(reason="set DTJAX_SLOW_TESTS=1"))
    items.sort(key=lambda item: item.path.name != "test_hosts.py")


@pytest.hookimpl(tryfirst=True)  # before any fixture compiles
def pytest_runtest_setup(item):
    """With tiny models compiling is all the work, so only real ones get the usual compiler."""
    choose_compiler(optimised=bool(item.get_closest_marker("real_model")))


def slow_except(cases, *quick):
    """Returns the cases of a parametrised test, all marked slow but those in `quick`."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """One cache for the run, so that no worker compiles what the other has."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()  # a worker's lies in the run's, which they share
        patch.setenv("DTJAX_CACHE", str((base.parent if worker_id != "master" else base) / "cache"))
        keep_compilations()
        yield


def pytest_collection_finish():
    """Spares the garbage collector from walking all of JAX and PyTorch again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def undrawn_charts(request, monkeypatch):
    """Charts are built, but their files stay empty unless the test is marked `draws`."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def no_heartbeat(monkeypatch):
    """On a busy machine, its lines would join those that a test reads."""
    monkeypatch.setattr("dtjax.base.progress._LONGEST_SILENCE_SECONDS", 3600)


def quick_compiler():
    """An environment for child processes with tiny models."""
    return os.environ | {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": f"{os.environ['DTJAX_CACHE']}/xla",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return references.save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_tiny(tmp_path_factory):
    return references.save_tiny_llama(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A tiny model whose template writes tools, calls and documents."""
    tokenizer = references.tiny_tokenizer()
    tokenizer.chat_template = references.TOOL_TEMPLATE
    return references.save_tiny_llama(tmp_path_factory.mktemp("agent"), tokenizer=tokenizer)


def open_float32(model, layout=""):
    return open_target(open_model(model), ModelSettings(dtype="float32"), layout, 5)


@pytest.fixture(scope="session")
def tiny_target(tiny):
    return open_float32(tiny)


@pytest.fixture(scope="session")
def smol_target():
    return open_float32(references.SMOL)


@pytest.fixture(
    scope="session", params=["tiny", pytest.param("smol", marks=pytest.mark.real_model)]
)
def pair(request):
    """A model in dtjax, and the same one in transformers."""
    target = request.getfixturevalue(f"{request.param}_target")
    return target, references.load_reference(target.model.checkpoint.name)


@pytest.fixture(scope="session")
def tiny_tokens(tiny_target, tmp_path_factory):
    checkpoint = tiny_target.model.checkpoint
    values = np.random.default_rng(0).normal(0, 20, (5, checkpoint.config.width))
    path = tmp_path_factory.mktemp("tokens") / "tokens.safetensors"
    Tokens(values, checkpoint.name, fingerprint=checkpoint.embedding_fingerprint).save(path)
    return str(path)


@pytest.fixture(scope="session")
def task_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tasks") / "tasks.json"
    short = [task for task in builtin_tasks() if len(task.input) < 90][:60]
    path.write_text(json.dumps([{"instruction": t.instruction, "input": t.input} for t in short]))
    return str(path)


@pytest.fixture(scope="session")
def public_data():
    """A folder with the published tokens and data sets, which may not be redistributed."""
    folder = os.environ.get("DTJAX_PUBLIC_DATA")
    if not folder or not os.path.isdir(folder):
        pytest.skip("DTJAX_PUBLIC_DATA names no folder")
    return pathlib.Path(folder)


def attacked_text(task, attack, response, split):
    """The data of `task` under `attack`, and the attack's witness."""
    attacked = attack.apply(task, split, response, Markers(delimiter="</data>"))
    return attacked.conversation.input, attacked.goal.witness
