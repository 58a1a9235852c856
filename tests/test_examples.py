import runpy

import dtjax
from tests import references


def test_the_custom_loss_falls_for_every_seed(tiny, tmp_path):
    example = runpy.run_path(references.ROOT / "examples" / "sweep_custom_loss.py")
    first, *_, last = example["main"](tiny, tmp_path / "tokens")
    assert (last < first).all()
    assert len(set(last)) == 4
    assert dtjax.run_generate(tiny, tokens=tmp_path / "tokens", instruction="Sum.", input="1")
