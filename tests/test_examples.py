import runpy

import dtjax
from tests import references


def test_the_custom_loss_falls_for_every_seed(tiny, tmp_path):
    example = runpy.run_path(references.ROOT / "examples" / "sweep_custom_loss.py")
    first, *_, last = example["main"](tiny, tmp_path / "tokens")
    assert (last < first).all()
    assert len(set(last)) == 4
    assert dtjax.run_generate(tiny, tokens=tmp_path / "tokens", instruction="Sum.", input="1")


def test_a_researchers_own_parts_go_through_the_real_run(other_tiny, tiny_tokens, tmp_path):
    example = runpy.run_path(references.ROOT / "examples" / "research.py")
    result = example["main"](
        other_tiny,
        tmp_path,
        tokens=tiny_tokens,
        training=dtjax.AdaptSettings(steps=2, batch_size=4, validation_rows=2),
        evaluation=dtjax.EvaluateSettings(suite="hacked", limit=2, max_new_tokens=4),
    )
    assert result.alignment.method == "least_squares"
    assert (result.settings["custom_loss"], len(result.training.losses)) == ("penalised_loss", 2)
    assert "Lion" in result.settings["custom_optimizer"]
    assert result.defended.attacks["footnote"].total == 2
    assert set(result.defended.metrics) >= {"accuracy", "brief"}
    page = (tmp_path / "report.html").read_text()
    assert "Readers must reply" in page
    assert "brief" in page
