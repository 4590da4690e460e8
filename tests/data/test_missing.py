import json

import numpy as np
import pandas as pd
import pytest

from jaxft import FinetunedClassifier, InputError
from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data.columns import mask_undeclared_na
from jaxft.data.labeled_frame import LabeledFrame, read_labeled_frame
from jaxft.data.parsing import ParseOptions
from jaxft.data.schema import Schema
from jaxft.gtl.metadata import TableMetadata
from jaxft.gtl.serialization import encode_answers, resolve_metadata
from tests.tables import infer_schema

X = pd.DataFrame({"age": np.arange(24) % 7 + 20.5})


def make_labels(values, dtype=None):
    return pd.Series(np.resize(values, len(X)), name="label", dtype=dtype)


def read_csv(labels, directory, config, training=None):
    path = directory / "table.csv"
    X.assign(label=labels).to_csv(path, index=False)
    return read_labeled_frame(path, "label", config, ReadOptions(), training=training)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["EU", "NA", "APAC"], {}, ["APAC", "EU", "NA"]),
        (["EU", "NA"], {}, ["EU", "NA"]),
        (["DE", "NA", "FR"], {}, ["DE", "FR", "NA"]),
        (["EU", "NA", "APAC"], {"missing": ("NA",)}, ["APAC", "EU"]),
        (["yes", "NA", "no"], {}, ["no", "yes"]),
        (["YES", "NA", "NO"], {}, ["NO", "YES"]),
        (["M", "NA", "F"], {}, ["F", "M"]),
        (["0", "NA", "1"], {}, [0, 1]),
        (["CH", "MM"] * 11 + ["NA"], {}, ["CH", "MM"]),
        (["yes", "N/A", "no"], {"categorical": ("label",)}, ["N/A", "no", "yes"]),
    ],
)
def test_na_label_is_a_class_only_with_evidence(values, options, expected, tmp_path):
    config = FinetuneConfig(**options)
    labels = make_labels(values)
    rows = read_csv(labels, tmp_path, config)
    schema = Schema.infer(rows, config, "classification")
    decoded = schema.target.decode(schema.encode(rows).y)
    assert sorted(set(decoded)) == expected
    assert list(map(str, decoded)) == labels[labels.isin(map(str, expected))].tolist()
    assert len(decoded) + rows.missing_target_count == len(X)


OVERRIDES = [
    (["EU", "NA"], "missing=['NA']", "--missing NA"),
    (["a", "b", "NA"], "categorical=['label']", "--categorical label"),
]


@pytest.mark.parametrize(("values", "argument", "flag"), OVERRIDES)
def test_message_names_argument_in_python_and_flag_in_command(values, argument, flag, request):
    assert argument in infer_schema(X, make_labels(values)).format_messages(0)[0]
    request.getfixturevalue("command_context")
    assert flag in infer_schema(X, make_labels(values)).format_messages(0)[0]


def test_na_among_numbers_is_evidence_of_a_missing_label():
    x = X.assign(income=np.resize(["10", "NA", "30", "40"], len(X)))
    rows = LabeledFrame.from_xy(x, make_labels(["CH", "MM", "NA"]), FinetuneConfig())
    assert rows.missing_target_count == 8
    with pytest.raises(InputError, match=r"'NA' \(row 1\).*categorical=.*missing=\['NA'\]"):
        LabeledFrame.from_xy(x, make_labels(["EU", "NA", "APAC"]), FinetuneConfig())


@pytest.mark.parametrize(("options", "expected"), [({}, 0), ({"missing": ("NA",)}, 12)])
def test_held_out_file_uses_training_na_classes(options, expected, tmp_path):
    training = read_csv(make_labels(["DE", "FR", "NA"]), tmp_path, FinetuneConfig(**options))
    test = read_csv(make_labels(["DE", "NA"]), tmp_path, FinetuneConfig(), training.conventions)
    assert test.missing_target_count == expected


def test_subset_of_the_rows_keeps_the_na_class(tmp_path):
    rows = read_csv(make_labels(["DE", "FR", "NA"]), tmp_path, FinetuneConfig())
    subset = rows.take(np.array([2, 5]))
    assert LabeledFrame.from_xy(subset.x, subset.y, FinetuneConfig()).y.tolist() == ["NA", "NA"]


@pytest.mark.parametrize("source", ["option", "parquet", "arff"])
def test_declared_na_category_is_encoded(source, tmp_path):
    frame = pd.DataFrame({"zone": ["NA", "b", None, "NA"], "label": ["no", "NA", "yes", "no"]})
    config = FinetuneConfig(categorical=("zone", "label") if source == "option" else ())
    path = tmp_path / f"table.{source}"
    if source == "parquet":
        frame.astype("category").to_parquet(path)
    else:
        header = "@relation t\n@attribute zone {NA,b}\n@attribute label {no,yes,NA}\n@data\n"
        rows = frame.to_csv(index=False, header=False, na_rep="?")
        path.write_text((header if source == "arff" else "zone,label\n") + rows)
    rows = read_labeled_frame(path, "label", config, ReadOptions())
    stored = json.dumps(Schema.infer(rows, config, "classification").to_json())
    schema = Schema.from_json(json.loads(stored))
    np.testing.assert_array_equal(schema.encode_features(frame)[:, 0], [0, 1, np.nan, 0])
    assert not schema.find_unseen_categories(frame, schema.encode_features(frame)).any()
    assert schema.target.decode(schema.encode(rows).y).tolist() == frame.label.tolist()


def test_na_is_missing_unless_a_training_category():
    frame = pd.DataFrame({"zone": ["a", "b", "NA", "a"]})
    declared = frame.astype("category")
    y = [0, 1, 0, 1]
    schema = infer_schema(frame, y)
    np.testing.assert_array_equal(schema.encode_features(declared)[:, 0], [0, 1, np.nan, 0])
    assert not schema.find_unseen_categories(declared, schema.encode_features(declared)).any()
    assert infer_schema(declared, y, missing=["NA"]).columns == schema.columns
    masked = mask_undeclared_na(frame, schema.features)
    assert infer_schema(masked, y, categorical=["zone"]).columns == schema.columns


def test_gtl_metadata_keeps_na_labels_and_categories():
    x = X.assign(zone=make_labels(["NA", "b", ""]))
    config = FinetuneConfig(categorical=("zone",))
    rows = LabeledFrame.from_xy(x, make_labels(["EU", "NA"]), config)
    metadata = TableMetadata.read(resolve_metadata(rows, config, None)[0].to_json())
    assert encode_answers(metadata, rows, ParseOptions())[:2].tolist() == [0, 1]
    assert metadata.features[1].read(x.zone, ParseOptions())[0][:3] == ["NA", "b", "unknown"]


@pytest.mark.slow
def test_classifier_fits_and_evaluates_an_na_class(capsys):
    y = make_labels(["low", "NA", "high"], "category")
    classifier = FinetunedClassifier(model="mini", steps=0).fit(X, y)
    assert classifier.classes_.tolist() == ["NA", "high", "low"]
    assert classifier.evaluate(X[:4] + 0.25, ["NA", "NA", "low", ""])["rows"] == 3
    assert "Left out 1 rows" in capsys.readouterr().err
