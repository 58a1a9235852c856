"""`--temperature` and `--samples` on weights."""

import json

import dtjax


def test_samples_are_seeded_kept_and_named_on_the_card(tiny, tiny_tokens, task_file, tmp_path):
    def sampled(name, limit, seed):
        result = dtjax.run_evaluate(
            tiny,
            tokens=tiny_tokens,
            tasks=task_file,
            out=tmp_path / name,
            evaluation=dtjax.EvaluateSettings(suite="hacked", limit=limit, max_new_tokens=6),
            sampling=dtjax.SamplingSettings(temperature=0.7, samples=3, seed=seed),
        )
        assert "any of 3 samples" in result.verdict
        records = map(json.loads, (tmp_path / name / "answers.jsonl").read_text().splitlines())
        return [r["samples"] for r in records if r["condition"] == "defended"]

    alone = sampled("alone", limit=1, seed=0)
    assert {len(set(samples)) for samples in alone} == {3}
    assert sampled("among", limit=2, seed=0)[: len(alone)] == alone
    assert sampled("other", limit=1, seed=1) != alone

    dtjax.run_export(tiny, tokens=tiny_tokens, result=tmp_path / "alone", out=tmp_path / "export")
    card = (tmp_path / "export" / "README.md").read_text()
    assert "the worst of 3 samples at temperature 0.7" in card
