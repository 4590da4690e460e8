"""The papers' experiments from end to end, on tiny models and synthetic tables."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments import distillation_benchmark, paper_tables
from experiments.gtl import evaluation
from jaxft.cli import run_command
from jaxft.gtl.metadata import TableMetadata
from tests.language_models import make_fruit_table, write_language_model
from tests.tables import make_churn_frame


@pytest.mark.slow
def test_paper_tables_runs_comparisons_and_resumes(stub_models, tmp_path, monkeypatch, capsys):
    frame = make_churn_frame(150)
    requested_ids = []

    def fetch_table(data_id, as_frame, return_X_y):
        requested_ids.append(data_id)
        return frame.drop(columns="churn"), frame.churn.astype("category")

    monkeypatch.setattr(paper_tables, "fetch_openml", fetch_table)
    flags = f"--out {tmp_path} --tables churn --splits 1 --steps 3 --learning-rate 1e-3".split()
    for _ in range(2):
        run_command(paper_tables.Options, paper_tables.reproduce_tables, flags)

    printed = capsys.readouterr()
    results = pd.read_csv(tmp_path / "results.csv", index_col=1)
    assert requested_ids == [40701]
    assert "8 trials, of which 8 are finished" in printed.err
    assert results.log_loss.notna().sum() == 9
    default = results.loc["default recipe"]
    assert default.change == pytest.approx(default.log_loss - results.log_loss["untuned"])
    curves = pd.read_csv(tmp_path / "churn" / "generators" / "curves.csv")
    assert curves[curves.method == "scm"].step.tolist() == [0, 1, 2, 3]
    assert all(text in printed.out for text in (f"{default.log_loss:.4f}", "0.2755", "1 of 1"))
    assert (tmp_path / "curves.png").exists()


@pytest.mark.slow
def test_gtl_evaluation_scores_every_method(stub_models, tmp_path, capsys):
    rng = np.random.default_rng(0)
    x, y = make_fruit_table(80)
    metadata = TableMetadata.read(Path(evaluation.__file__).parent / "meta" / "car.json")
    car = {feature.name: rng.choice(list(feature.value_dict), 300) for feature in metadata.features}
    tables = tmp_path / "tables"
    tables.mkdir()
    pd.DataFrame(car | {"y": np.resize(metadata.labels, 300)}).to_csv(
        tables / "car.csv", index=False
    )
    x.join(y).to_csv(tables / "fruit.csv", index=False)
    model = write_language_model(tmp_path / "model")
    flags = (
        f"--out {tmp_path / 'out'} --data {tmp_path} --model {model} --tables car --corpus fruit"
    )

    def run_evaluation(extra_flags):
        run_command(evaluation.Options, evaluation.run_evaluation, f"{flags} {extra_flags}".split())

    run_evaluation("--steps 2 --shot-steps 1")

    scored = [line for line in capsys.readouterr().out.splitlines() if " car 0." in line]
    assert len(scored) == 2 + 3 * 4
    # The labels are unrelated to the features, so any real skill would be a leak.
    assert all(0.35 < float(line.split()[-1]) < 0.65 for line in scored)
    with pytest.raises(SystemExit, match="2"):
        run_evaluation("--steps 3 --shot-steps 1")


@pytest.mark.slow
def test_distillation_benchmark_scores_each_table(stub_models, linear_network, tmp_path, capsys):
    (tmp_path / "group").mkdir()
    make_churn_frame(200).to_csv(tmp_path / "group" / "churn.csv", index=False)
    distillation_benchmark.run_benchmark(distillation_benchmark.Options(data=tmp_path))
    median = re.search(r"^auc change +(\S+)", capsys.readouterr().out, re.MULTILINE)[1]
    assert abs(float(median)) < 0.05
