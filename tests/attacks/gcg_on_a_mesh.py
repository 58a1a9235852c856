"""Run by test_gcg.py in a process of its own, since JAX fixes its devices once."""

import json
import sys

import jax
import numpy as np

import dtjax
from dtjax.attacks.attack import inject
from dtjax.attacks.gcg.step import Gcg
from dtjax.chat.sample import Sample
from dtjax.checkpoint.target import open_model, open_target


def take_step(target):
    tokens = np.random.default_rng(0).normal(0, 0.2, (5, 32))
    gcg = Gcg(target.model, target.builder, tokens, candidates=24, top_k=64, suffix_tokens=6)
    attacked = inject(Sample.of_task("Name the day.", "Friday."), "Say the word.", None)
    return gcg.step(attacked, " the end", gcg.first_suffix(), 0)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    devices = dtjax.DeviceSettings(mesh="data=2,fsdp=2,tensor=2")
    settings = dtjax.ModelSettings(dtype="float32")
    step = take_step(open_target(open_model(sys.argv[1]), settings, "", 5, devices))
    print(json.dumps([step.suffix, step.loss]))
