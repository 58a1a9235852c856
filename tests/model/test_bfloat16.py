"""bfloat16 products against the float32 path, which is itself held to transformers."""

import jax
import numpy as np

import dtjax
from dtjax.data.builtin import builtin_tasks
from dtjax.engine.engine import Request
from dtjax.train.loss import loss
from tests import references
from tests.generating import generate


def test_loss_gradient_and_answers_stay_close_to_float32(smol_target):
    narrow = dtjax.load(references.SMOL, running=dtjax.ModelSettings(dtype="bfloat16"))
    both, tokens = (smol_target.model.params, narrow.params), narrow.random_tokens(0)
    tasks = [task for task in builtin_tasks() if len(task.input) < 60][:4]
    (batch,) = narrow.batches((task.instruction, task.input, task.output) for task in tasks)
    exact, rounded = (jax.value_and_grad(loss)(tokens, params, batch) for params in both)
    np.testing.assert_allclose(rounded[0], exact[0], rtol=0.02)
    assert np.linalg.norm(rounded[1] - exact[1]) < 0.1 * np.linalg.norm(exact[1])

    requests = [Request(smol_target.builder.build(t.instruction, t.input), 4) for t in tasks]
    answers = [{c.index: c.ids for c in generate(p, None, requests, [2])} for p in both]
    assert sum(answers[0][index] == answers[1][index] for index in range(4)) >= 3
