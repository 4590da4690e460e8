"""The correction of a default learning rate, and tables beyond one context."""

from dataclasses import replace

import numpy as np
import pytest

from jaxft import FinetunedClassifier, load, load_model, save_model
from jaxft.config import TuningDefaults
from jaxft.finetuning import ensemble
from jaxft.finetuning.learning_rate import compute_correction
from jaxft.generators.base import TableSampler
from tests.tables import make_numeric_table


@pytest.mark.parametrize(
    ("distance", "expected"),
    [(0, 1), (1e-4, 10), (0.01, 5), (0.05, 1), (0.25, 1), (0.5, 0.2), (3, 0.1), (np.nan, 0.1)],
)
def test_correction_follows_distance_within_tenfold(distance, expected):
    initial = np.full((3, 2), 0.5)
    correction = compute_correction(initial, initial * np.exp(distance))
    assert correction == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("rate", "is_too_low"), [(1e-6, True), (10.0, False)])
def test_fit_corrects_default_rate_but_not_given_one(rate, is_too_low, tiny_checkpoint, tmp_path):
    model = replace(load_model(tiny_checkpoint), defaults=TuningDefaults(learning_rate=rate))
    save_model(model, tmp_path / "model")
    table = make_numeric_table()

    def get_used_rate(**options):
        classifier = FinetunedClassifier(tmp_path / "model", "raw", steps=1, **options)
        return classifier.fit(table.x, table.y).metrics_["recipe"]["learning_rate"]

    assert get_used_rate() > 2 * rate if is_too_low else get_used_rate() < rate / 2
    assert get_used_rate(learning_rate=rate) == rate


def test_large_table_predicts_from_bounded_contexts_after_saving(
    tiny_checkpoint, tmp_path, monkeypatch
):
    context_sizes = []
    prefilled_model = ensemble.PrefilledModel

    def record_size(backbone, params, x, *arguments):
        context_sizes.append(len(x))
        return prefilled_model(backbone, params, x, *arguments)

    monkeypatch.setattr(ensemble, "PrefilledModel", record_size)
    table = make_numeric_table(12_000)
    classifier = FinetunedClassifier(tiny_checkpoint, steps=0, context_rows=100)
    expected = classifier.fit(table.x, table.y).predict_proba(table.x[:9])
    classifier.save(tmp_path / "run")

    np.testing.assert_array_equal(load(tmp_path / "run").predict_proba(table.x[:9]), expected)
    assert set(context_sizes) == {100}
    assert classifier.metrics_["rows"]["validation"] == pytest.approx(2500, abs=3)
    assert classifier.metrics_["conditions"]["generator"] == "Raw()"


def test_episodes_of_large_table_reach_all_rows_and_every_class():
    table = make_numeric_table(20_000)
    table.x[:, 0] = np.arange(20_000)
    table.y[777] = table.y.max() + 1
    sampler = TableSampler((table,))
    samples = [sampler.sample(np.random.default_rng(seed), 5000).x[:, 0] for seed in range(60)]
    assert all(len(set(sample)) == 5000 and 777 in sample for sample in samples)
    assert len(np.unique(samples)) == 20_000
