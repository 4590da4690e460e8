"""Exporting a run to the `tabpfn` package."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from jaxft import FinetunedClassifier, FinetunedRegressor, InputError
from jaxft.finetuning.ensemble import Member
from tests.tables import make_churn_frame, make_numeric_table, make_price_data


def make_extreme_frame(row_count, seed=0):
    """Add a large offset, an infinite value and an outlier, which the export has to preprocess."""
    frame = make_churn_frame(row_count, seed)
    frame["visits"] += 1e9
    frame.loc[3:4, "spend"] = [np.inf, 999_999]
    return frame


FRAME = make_extreme_frame(120)
TEST_FRAME = make_extreme_frame(30, seed=1)
X = FRAME.drop(columns="churn")
Y = FRAME.churn
OPTIONS = {"generator": "raw", "steps": 5, "learning_rate": 1e-2, "fallback": False}


def export_and_load(estimator, directory, monkeypatch):
    """Follow the exported README. Return the `tabpfn` estimator and the encoded test rows."""
    estimator.export(directory)
    monkeypatch.chdir(directory)
    [code] = re.findall(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)
    namespace = {}
    exec(code, namespace)
    columns = []
    for feature in json.loads((directory / "settings.json").read_text())["features"]:
        values = TEST_FRAME[feature["name"]]
        if feature["levels"]:
            values = values.map({level: code for code, level in enumerate(feature["levels"])})
        clipped = values.astype(float).clip(feature["low"], feature["high"])
        columns.append(np.where(np.isfinite(values), clipped, values) - feature["origin"])
    return namespace["model"], np.column_stack(columns)


def test_exported_classifier_matches_in_tabpfn(tiny_checkpoint, tmp_path, monkeypatch):
    classifier = FinetunedClassifier(tiny_checkpoint, **OPTIONS).fit(X, Y)
    reference, x = export_and_load(classifier, tmp_path / "export", monkeypatch)
    probabilities = reference.predict_proba(x)
    np.testing.assert_allclose(probabilities, classifier.predict_proba(TEST_FRAME), atol=1e-5)
    untuned = FinetunedClassifier(tiny_checkpoint, steps=0).fit(X, Y)
    assert np.abs(probabilities - untuned.predict_proba(TEST_FRAME)).max() > 0.05


def test_exported_regressor_matches_in_tabpfn(tiny_regressor, tmp_path, monkeypatch):
    # The row count of the other regression tests, so that their compiled functions are reused.
    _, y = make_price_data(160)
    regressor = FinetunedRegressor(tiny_regressor, allow_negative=True, **OPTIONS)
    regressor.fit(make_extreme_frame(160).drop(columns="churn"), y)
    reference, x = export_and_load(regressor, tmp_path / "export", monkeypatch)
    levels = [0.01, 0.25, 0.5, 0.99]
    tolerance = {"atol": 1e-4 * y.std(), "rtol": 0}
    np.testing.assert_allclose(reference.predict(x), regressor.predict(TEST_FRAME), **tolerance)
    quantiles = np.transpose(reference.predict(x, output_type="quantiles", quantiles=levels))
    expected = regressor.predict_quantiles(TEST_FRAME, levels)
    np.testing.assert_allclose(quantiles, expected, **tolerance)


def test_exported_readme_has_first_member_score_and_license(tiny_checkpoint, tmp_path):
    classifier = FinetunedClassifier(tiny_checkpoint, folds=2, **OPTIONS)
    classifier.fit(X[:90], Y[:90], X_val=X[90:], y_val=Y[90:])
    predictor = classifier.run_.predictor
    training, validation = map(predictor.context.take, np.split(np.arange(120), [90]))
    first_member = replace(predictor, context=training, members=predictor.members[:1])
    loss = log_loss(validation.y, first_member.predict_probabilities(validation.x))
    assert loss != classifier.verdict_["validation"]["tuned"]["log_loss"]

    for model_name, file_stem, license_text in (
        ("tabpfn-v2", "TabPFN-tuned", "Built with PriorLabs-TabPFN. These weights are derived"),
        ("some.ckpt", "TabPFN-tuned", "keep the licence of the checkpoint"),
        ("mini", "tuned", "Apache 2.0"),
    ):
        classifier.metrics_["settings"]["model"] = model_name
        classifier.export(tmp_path / model_name)
        readme = (tmp_path / model_name / "README.md").read_text()
        assert (tmp_path / model_name / f"{file_stem}.safetensors").exists()
        for expected in (f"Log-loss: {loss:.4g}", "On CUDA", license_text):
            assert expected in readme
    with pytest.raises(InputError, match="exists already"):
        classifier.export(tmp_path / "mini")


def test_exported_untuned_run_matches_its_plain_view(tiny_checkpoint, tmp_path, monkeypatch):
    classifier = FinetunedClassifier(tiny_checkpoint, steps=0, context_rows=100).fit(X, Y)
    reference, x = export_and_load(classifier, tmp_path / "export", monkeypatch)
    run = classifier.run_
    plain = replace(run.predictor, members=(Member(run.predictor.options.get_plain_view(0)),))
    expected = plain.predict_probabilities(run.schema.encode_features(TEST_FRAME))
    np.testing.assert_allclose(reference.predict_proba(x), expected, atol=1e-5)
    assert "kept the untuned predictor" in (tmp_path / "export" / "README.md").read_text()


def test_export_rejects_too_many_classes(tiny_checkpoint, tmp_path):
    table = make_numeric_table(120, feature_count=3, class_count=11)
    classifier = FinetunedClassifier(tiny_checkpoint, **OPTIONS).fit(table.x, table.y)
    with pytest.raises(InputError, match="11 classes"):
        classifier.export(tmp_path / "many_classes")
