"""Copies, repeated identifiers and later rows stay out of GTL's scores."""

import numpy as np
import pandas as pd
import pytest

from jaxft import InputError
from jaxft.gtl import GTLClassifier
from jaxft.gtl.__main__ import main
from jaxft.gtl.labeled_rows import LabeledRows
from jaxft.gtl.saved_run import load_run
from jaxft.gtl.validation import ValidationSet


def make_visits(patient_count=30, seed=0):
    """Each patient has four rows with nearly equal features, and one random label."""
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(patient_count), 4)
    frame = pd.DataFrame(rng.integers(10, 99, (patient_count, 3))[patients], columns=list("abc"))
    return frame.assign(
        patient=[f"P{index:03}" for index in patients],
        dose=rng.integers(1000, size=len(frame)),
        y=np.where(rng.permutation(patient_count)[patients] % 2, "yes", "no"),
    )


def make_drifting_sales(first_date, row_count=160):
    """The label changes halfway through the dates, which are day-first text."""
    rng = np.random.default_rng(0)
    dates = pd.date_range(first_date, periods=row_count).strftime("%d/%m/%Y")
    is_sold = (np.arange(row_count) >= row_count // 2) ^ (rng.random(row_count) < 0.1)
    frame = pd.DataFrame({"day": dates, "price": rng.integers(1000, size=row_count)})
    return frame, pd.Series(np.where(is_sold, "yes", "no"))


def test_drifting_table_validates_on_its_latest_rows(tiny_llama, monkeypatch):
    x, y = make_drifting_sales("2024-01-01")
    validation_days = set()
    predict = ValidationSet.predict

    def record_validation(self, model, *, is_tuned):
        validation_days.update(self.parts[0].frame.day)
        return predict(self, model, is_tuned=is_tuned)

    monkeypatch.setattr(ValidationSet, "predict", record_validation)

    GTLClassifier(tiny_llama, steps=1, objective="answer").fit(x, y)

    assert validation_days == set(x.day[120:])


def test_evaluate_rejects_only_rows_before_the_end_of_training(tiny_llama):
    classifier = GTLClassifier(tiny_llama, steps=1).fit(*make_drifting_sales("2024-01-01"))
    with pytest.raises(InputError, match=r"(?s)10 test rows are earlier.*drifts along 'day'"):
        classifier.evaluate(*make_drifting_sales("2024-05-29", 20))
    assert classifier.evaluate(*make_drifting_sales("2024-07-01", 10))["rows"] == 10


def test_copies_do_not_validate_a_head(tiny_llama):
    visits = make_visits()
    x = visits[["a", "b", "c"]]
    aucs = {
        detect_leakage: GTLClassifier(tiny_llama, steps=20, detect_leakage=detect_leakage)
        .fit(x, visits.y)
        .verdict_["validation"]["tuned"]["auc"]
        for detect_leakage in (False, True)
    }
    assert aucs[False] > 0.85
    # Two standard errors of the AUC of 22 independent rows.
    assert aucs[True] == pytest.approx(0.5, abs=0.26)


def test_evaluate_rejects_the_patients_of_training(tiny_llama):
    visits = make_visits()
    later_visits = make_visits(seed=1)
    classifier = GTLClassifier(tiny_llama, steps=1).fit(visits.drop(columns="y"), visits.y)
    with pytest.raises(InputError, match="120 test rows are in the groups of training rows"):
        classifier.evaluate(later_visits.drop(columns="y"), later_visits.y)


@pytest.mark.parametrize("flags", ["tables/visits.csv --target y --holdout 0.2", "tables"])
def test_train_command_splits_by_patient(flags, tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables").mkdir()
    make_visits().to_csv("tables/visits.csv", index=False)
    training_patients = set()
    validation_patients = set()
    tokenize = LabeledRows.tokenize
    predict = ValidationSet.predict

    def record_training(self, tokenizer, validation_count=0):
        training_patients.update(self.frame.patient[validation_count:])
        return tokenize(self, tokenizer, validation_count)

    def record_validation(self, model, *, is_tuned):
        validation_patients.update(self.parts[0].frame.patient)
        return predict(self, model, is_tuned=is_tuned)

    monkeypatch.setattr(LabeledRows, "tokenize", record_training)
    monkeypatch.setattr(ValidationSet, "predict", record_validation)

    main(f"train --model {tiny_llama} --steps 1 --objective answer --data {flags}".split())

    assert "'patient' looks like a repeated identifier" in " ".join(capsys.readouterr().err.split())
    assert validation_patients
    assert not validation_patients & training_patients
    test_row_count = load_run(tmp_path / "run").verdict.get("test", {"rows": 0})["rows"]
    assert 4 * len(validation_patients | training_patients) + test_row_count == 120
