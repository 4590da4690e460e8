"""report.html: a self-contained page, rendered from a run's metrics and schema."""

from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from jaxft.data.columns import Column
from jaxft.data.schema import Schema
from jaxft.report import tables, text

# A larger edge matrix is reduced to the target and the features with the most edges.
MAX_MATRIX_NODES = 40
MAX_IMPORTANCE_BARS = 30


class HistogramBin(NamedTuple):
    label: str
    real_fraction: float
    synthetic_fraction: float
    # The bin of missing values and rare categories.
    is_other: bool = False


class ImportanceBar(NamedTuple):
    """Positions are percentages of the chart's width."""

    name: str
    label: str
    zero: float
    mean: float
    low: float
    high: float


def render_report(metrics: dict[str, Any], schema: Schema) -> str:
    """Return the HTML of a run's report. `metrics` is the content of its metrics.json."""
    # Imported here, so that prediction does not wait for matplotlib.
    from jaxft.report import plots

    environment = Environment(
        loader=PackageLoader("jaxft.report", "."), autoescape=True, undefined=StrictUndefined
    )
    evaluation = metrics["verdict"]
    curves = None
    if history := metrics.get("history"):
        curves = plots.plot_learning_curves(history, evaluation["best_step"])
    splits = tables.get_quality_splits(evaluation)
    plot = plots.plot_residuals if schema.task == "regression" else plots.plot_class_curves
    quality_plots = {
        split: plot(evaluation[split]) for split in splits if evaluation[split].get("curves")
    }
    tuning_tables = tables.make_tuning_tables(evaluation)
    return environment.get_template("report.html.jinja").render(
        metrics=metrics,
        evaluation=evaluation,
        schema=schema,
        text=text,
        tables=tables,
        splits=splits,
        quality_plots=quality_plots,
        importance=_make_importance_chart(evaluation, schema),
        tuning_tables=tuning_tables,
        curves=curves,
        calibration=plots.plot_calibration(evaluation, schema.task) if tuning_tables else None,
        generators=[_make_generator_section(e, schema) for e in metrics.get("synthetic", [])],
    )


def _make_importance_chart(
    evaluation: dict[str, Any], schema: Schema
) -> tuple[str, list[ImportanceBar]] | None:
    """Return a title and bars. They are HTML, as the plots contain no text from the table."""
    if "importance" not in evaluation:
        return None
    title, _, rows = tables.make_importance_table(evaluation, schema.task, MAX_IMPORTANCE_BARS)
    intervals = [evaluation["importance"]["columns"][name] for name, _ in rows]
    values = np.nan_to_num(
        np.array([[0, each["mean"], each["low"], each["high"]] for each in intervals], float)
    )
    positions = (100 * (values - values.min()) / (np.ptp(values) or 1)).round(1).tolist()
    pairs = zip(rows, positions, strict=True)
    return title, [ImportanceBar(name, label, *each) for (name, label), each in pairs]


def _make_generator_section(diagnostics: dict[str, Any], schema: Schema) -> dict[str, Any]:
    target = schema.target.column
    # The diagnostics cover only the first features of a wide table.
    feature_histograms = zip(schema.features, diagnostics["features"], strict=False)
    histograms = [(target, diagnostics["target"]), *feature_histograms]
    frequencies = diagnostics.get("edge_frequencies")
    return {
        "name": diagnostics["generator"],
        "histograms": [(column, _make_bins(column, histogram)) for column, histogram in histograms],
        "edges": _make_edge_rows(frequencies, [*schema.features, target]) if frequencies else None,
    }


def _make_bins(column: Column, histogram: dict[str, Any]) -> list[HistogramBin]:
    labels = [*(_format_value(column, value) for value in histogram["values"]), "other"]
    *bins, other = map(HistogramBin, labels, histogram["real"], histogram["synthetic"], strict=True)
    if other.real_fraction or other.synthetic_fraction:
        bins.append(other._replace(is_other=True))
    return bins


def _format_value(column: Column, value: float) -> str:
    if column.kind == "category":
        return str(column.levels[round(value)])
    if column.kind == "date":
        return str(np.datetime64(round(value / 60), "m")).replace("T", " ")
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _make_edge_rows(
    frequencies: list[list[float]], nodes: list[Column]
) -> list[tuple[str, list[float]]]:
    """Return each displayed node's name, and the frequencies of its outgoing edges."""
    matrix = np.array(frequencies)
    priorities = matrix.sum(axis=0) + matrix.sum(axis=1)
    # The target is always displayed.
    priorities[-1] = np.inf
    indices = np.sort(np.argsort(priorities, kind="stable")[-MAX_MATRIX_NODES:])
    return [(nodes[index].name, matrix[index, indices].tolist()) for index in indices]
