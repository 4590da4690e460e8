import pytest

from experiments.gtl import ablation
from jaxft.storage import read_json
from tests.language_models import make_fruit_table


@pytest.mark.slow
def test_ablation_scores_every_variant(tiny_llama, tmp_path):
    x, y = make_fruit_table(160)
    (tmp_path / "tables").mkdir()
    x.join(y).to_csv(tmp_path / "tables" / "fruit.csv", index=False)
    options = {"model": str(tiny_llama), "table": "fruit", "blocks": 1, "draws": 1, "test_rows": 30}

    ablation.run_ablation(ablation.Options(out=tmp_path / "out", data=tmp_path, **options))

    [scores] = map(read_json, (tmp_path / "out").iterdir())
    assert len(scores) == 1 + sum(len(variant.steps) for variant in ablation.VARIANTS)
    assert scores["paper, 128 steps"] > max(0.9, scores["paper, 0 steps"])
