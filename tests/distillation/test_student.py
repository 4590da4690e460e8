"""Students of a stub network, in Python and as ONNX files."""

import json
import pickle
import runpy

import numpy as np
import onnx
import pandas as pd
import pytest

from jaxft import FinetunedClassifier, FinetunedRegressor, InputError, Student, UnusualInputWarning
from jaxft.finetuning.ensemble import Predictor
from tests.linear_network import predict_linear
from tests.tables import make_price_data


def make_frame(row_count, seed):
    """Return every column type, missing values, and a column that is named like an output."""
    x, y = make_price_data(row_count, seed)
    rng = np.random.default_rng(seed)
    x["spend"] = np.log(x.spend)
    x["born"] = pd.Timestamp("1990-01-01") + pd.to_timedelta(
        rng.integers(9000, size=row_count), "D"
    )
    x["prediction"] = rng.random(row_count) < 0.5
    return x, y


X, PRICES = make_frame(200, seed=0)
X_TEST, TEST_PRICES = make_frame(100, seed=2)
# Three classes, whose labels are not their indices.
Y, Y_TEST = (10 * np.digitize(prices, [155, 175]) for prices in (PRICES, TEST_PRICES))


@pytest.fixture(scope="module", autouse=True)
def stub_network():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Predictor, "predict_probabilities", predict_linear)
        yield


@pytest.fixture(scope="module")
def classifier(tiny_checkpoint):
    return FinetunedClassifier(tiny_checkpoint, steps=0, positive_class=10, threshold=0.1).fit(X, Y)


@pytest.fixture(scope="module")
def student(classifier):
    return classifier.distill(X_TEST, Y_TEST)


@pytest.fixture
def directory(student, tmp_path):
    student.save(tmp_path / "student")
    return tmp_path / "student"


def score_records(directory, frame):
    records = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
    return pd.DataFrame(runpy.run_path(directory / "serve.py")["score_records"](records))


def test_student_imitates_classifier_and_reports_the_difference(student, classifier):
    expected = classifier.predict_proba(X_TEST)
    assert np.abs(student.predict_proba(X_TEST) - expected).mean() < 0.01
    agreement = np.mean(student.predict(X_TEST) == classifier.predict(X_TEST))
    assert student.scores_["fidelity"]["agreement"] == agreement > 0.95
    # The threshold changes many predictions.
    assert np.mean(student.predict(X_TEST) == student.classes_[expected.argmax(axis=1)]) < 0.9
    losses = -np.log(student.predict_proba(X_TEST) / expected)[np.arange(100), Y_TEST // 10]
    assert student.scores_["change"]["log_loss"]["mean"] == pytest.approx(losses.mean())
    assert "Student - run" in student.summary()


def test_service_matches_student_and_flags_unusual_rows(student, directory):
    frame = X_TEST.copy()
    frame.loc[0, "visits"] = 700
    frame.loc[1, "plan"] = "gold"
    frame.loc[2, ["spend", "born"]] = None
    results = score_records(directory, frame)
    with pytest.warns(UnusualInputWarning, match="2 of 100 rows"):
        probabilities, labels = student.predict_proba(frame), student.predict(frame)
    np.testing.assert_allclose(pd.DataFrame(list(results.probabilities)), probabilities, atol=1e-6)
    assert results.prediction.tolist() == list(map(str, labels))
    assert np.flatnonzero(results.is_unusual).tolist() == [0, 1]


def test_saved_student_is_valid_onnx_without_training_rows(student, directory):
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    content = b"".join(path.read_bytes() for path in directory.iterdir())
    # Only the edges of the bins can be training values.
    assert sum(value.tobytes() in content for value in X.spend.to_numpy()) <= 14
    for copy in (Student.load(directory), pickle.loads(pickle.dumps(student))):
        np.testing.assert_array_equal(copy.predict(X_TEST), student.predict(X_TEST), strict=True)
        with pytest.warns(UnusualInputWarning):
            copy.predict(X_TEST.assign(visits=700))


def test_existing_directory_and_corrupt_model_are_rejected(student, directory):
    with pytest.raises(InputError, match="exists already"):
        student.save(directory)
    (directory / "model.onnx").write_bytes(student.onnx_model[:-1])
    with pytest.raises(InputError, match=r"corrupt: model\.onnx"):
        Student.load(directory)


def test_distill_rejects_training_rows_as_test_rows(classifier):
    with pytest.raises(InputError, match="also training rows"):
        classifier.distill(X, Y)


def test_student_of_regressor_keeps_the_units_and_the_floor(tiny_regressor, tmp_path):
    regressor = FinetunedRegressor(tiny_regressor, steps=0).fit(X, 1e9 * (PRICES - 150).clip(0))
    student = regressor.distill()
    predictions = student.predict(X_TEST)
    expected = regressor.predict(X_TEST)
    assert np.abs(predictions - expected).mean() < 0.03 * expected.std()
    assert predictions.min() == 0
    assert "real training rows" in student.summary()
    student.save(tmp_path / "student")
    np.testing.assert_allclose(score_records(tmp_path / "student", X_TEST).prediction, predictions)
