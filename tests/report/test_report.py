import json
from dataclasses import dataclass
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from jaxft import FinetunedClassifier, load
from jaxft.generators.base import TableSampler
from jaxft.generators.blend import Blend
from jaxft.generators.diagnostics import compute_fidelity_diagnostics
from jaxft.generators.raw import Raw
from jaxft.generators.scm.generator import SCMSampler
from jaxft.report.numbers import format_interval
from jaxft.report.tables import format_score, make_tuning_tables
from jaxft.report.text import format_conclusion
from tests.tables import make_churn_frame, make_numeric_table

# Text that the report must escape.
COLUMN_NAME = '"><script>alert(1)</script>'
CATEGORY = "<img src=x onerror=alert(2)>"
LABEL = "</table><b>$\\frac{ {{ 7*7 }} 数"


class ParsedReport(HTMLParser):
    def __init__(self, run_directory):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.texts = []
        self.feed((run_directory / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())


@dataclass
class StubSCM:
    """Returns the real rows, and one edge from the first feature to the target."""

    def fit(self, table, request):
        node_count = table.x.shape[1] + 1
        frequencies = np.zeros((node_count, node_count))
        frequencies[0, -1] = 0.83
        return SCMSampler((table,), edge_frequencies=frequencies)


@pytest.fixture(scope="module")
def run_directory(tiny_checkpoint, tmp_path_factory):
    x = make_churn_frame(160).replace({"plus": CATEGORY, "yes": LABEL})
    x = x.rename(columns={"spend": COLUMN_NAME})
    x = x.assign(constant=1, day=pd.date_range("2024-01-01", periods=160).astype(str))
    x.loc[:9, "day"] = "9999-12-31T23:59:59-05:00"
    y = x.pop("churn")
    classifier = FinetunedClassifier(tiny_checkpoint, Blend([Raw(), StubSCM()]), steps=10)
    classifier.fit(x[:120], y[:120]).evaluate(x[120:], y[120:], record=True)
    classifier.compute_feature_importance(x[120:], y[120:], max_rows=4, record=True)
    directory = tmp_path_factory.mktemp("run")
    classifier.save(directory)
    return directory


def test_report_has_every_section(run_directory):
    report = ParsedReport(run_directory)
    evaluation = load(run_directory).verdict_
    for expected in (
        format_conclusion(evaluation),
        format_score(evaluation["test"], "kept", "auc"),
        "Linear model",
        "Sensitivity (recall)",
        "Which columns matter",
        "30 validation rows (used for selection)",
        "40 held-out rows (unbiased)",
        "Learning curves",
        "Calibration",
        "Real and synthetic columns: stubscm",
        "2024-01-1",
        "constant (left out)",
        f"learning_rate {load(run_directory).metrics_['recipe']['learning_rate']}",
        "scikit-learn",
    ):
        assert expected in report.text
    assert "columns: raw" not in report.text
    assert report.text.count("(left out)") == 1
    # The edge is in the row of its source.
    assert report.texts[report.texts.index("83") - 1] == COLUMN_NAME


def test_report_escapes_table_text_and_loads_no_external_resource(run_directory):
    report = ParsedReport(run_directory)
    assert all(text in report.text for text in (COLUMN_NAME, CATEGORY, LABEL))
    assert not {"script", "b", "link"} & set(report.tags)
    sources = [value for name, value in report.attributes if name in ("src", "href", "onerror")]
    assert [source[:18] for source in sources] == ["data:image/svg+xml"] * 4


def test_untuned_run_has_report_and_strict_json(tiny_checkpoint, tmp_path):
    table = make_numeric_table()
    classifier = FinetunedClassifier(tiny_checkpoint, steps=0).fit(table.x, table.y)
    # One row has neither an AUC nor an interval.
    test_table = make_numeric_table(seed=1)
    classifier.evaluate(test_table.x[:1], test_table.y[:1], record=True)
    classifier.save(tmp_path)
    assert "steps is 0" in ParsedReport(tmp_path).text
    metrics = json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["verdict"]["test"]["kept"]["auc"] is None


def test_save_does_not_overwrite_unrelated_report(run_directory, tmp_path):
    (tmp_path / "report.html").write_text("unrelated")
    with pytest.raises(ValueError, match="not a run's"):
        load(run_directory).save(tmp_path, overwrite=True)
    assert (tmp_path / "report.html").read_text() == "unrelated"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ((-0.1, -0.15, -0.05), "Tuning helped: held-out log-loss is 20.0% lower"),
        ((0.1, 0.05, 0.15), "Tuning harmed: held-out log-loss is 20.0% higher"),
        ((-0.1, -0.25, 0.05), "No clear difference"),
        ((-0.1, None, None), "No clear difference"),
        (None, "Whether tuning helped is not settled"),
    ],
)
def test_conclusion_requires_significant_change_on_test_rows(change, expected):
    evaluation = {"kept": "tuned"}
    if change:
        evaluation["test"] = {
            "rows": 9,
            "untuned": {"log_loss": 0.5},
            "change": {"log_loss": dict(zip(("mean", "low", "high"), change, strict=True))},
        }
    assert format_conclusion(evaluation).startswith(expected)


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((0.9412, 0.8649, 0.9791), "0.94 (0.86 to 0.98)"),
        ((0.9412, 0.9301, 0.9508), "0.941 (0.930 to 0.951)"),
        ((51_234.5, 48_765.4, 53_901.2), "51,200 (48,800 to 53,900)"),
        ((-1e-17, -0.06, 0.06), "0.00 (-0.06 to 0.06)"),
        ((3.14159e-20, 3.1e-20, 3.25e-20), "3.14e-20 (3.10e-20 to 3.25e-20)"),
        ((0.25, None, None), "0.2500"),
    ],
)
def test_figure_has_the_precision_of_its_interval(interval, expected):
    assert format_interval(*interval, sign="") == expected


@pytest.mark.parametrize(
    ("tuned_share", "expected"),
    [
        (0, ["Untuned", "Tuned alone"]),
        (0.5, ["Untuned", "Tuned alone", "Kept", "Kept - untuned"]),
        (1, ["Untuned", "Tuned alone", "Kept - untuned"]),
    ],
)
def test_tuning_table_repeats_no_column(tuned_share, expected, run_directory):
    verdict = json.loads((run_directory / "metrics.json").read_text())["verdict"]
    table = make_tuning_tables(verdict | {"tuned_share": tuned_share})[0]
    assert table.headings[1:] == expected


def test_diagnostics_show_shift_and_missing_values():
    real = make_numeric_table(200, feature_count=2)
    synthetic = make_numeric_table(200, feature_count=2)
    synthetic.x[:, 0] += 100
    synthetic.x[:50, 1] = np.nan
    [entry] = compute_fidelity_diagnostics(StubSCM(), TableSampler((synthetic,)), real, 200, seed=0)
    shifted, incomplete = entry["features"]
    assert shifted["synthetic"][-2] == 1
    assert shifted["real"][-2] < 0.1
    assert incomplete["real"][-1] == 0
    assert incomplete["synthetic"][-1] == 0.25
    assert entry["target"]["real"] == entry["target"]["synthetic"]
