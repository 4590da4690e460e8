"""`python -m experiments.paper_tables`"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import fetch_openml

from experiments.public_tables import find_public_file
from jaxft import compare, load_model
from jaxft.cli import run_command
from jaxft.comparison.trials import CURVES_FILE, FOLD_COUNT, RESULTS_FILE, UNTUNED
from jaxft.config import RecipeName
from jaxft.data.io import read_table
from jaxft.errors import InputError, format_items
from jaxft.report.numbers import format_interval

OPENML_IDS = {"blood": 1464, "churn": 40701, "credit-g": 31, "diabetes": 37, "splice": 46}
MAX_ROWS = 1000
DEFAULT_RECIPE = "default recipe"
SYNTHETIC = ["mixed", "scm", "augment"]
LINE_STYLES: dict[str, dict[str, Any]] = {"raw": {"color": "black", "linewidth": 2}}
# Test log-loss in tables 1, 4 and 5 of Bühler et al. (2025), for the untuned model, raw and
# SYNTHETIC. None is a run that crashed.
PAPER_LOSSES = {
    "TabPFN v2": {
        "blood": (0.49801, 0.47887, None, 0.47134, 0.47735),
        "churn": (0.15646, 0.27553, 0.23701, 0.23822, 0.23407),
        "credit-g": (0.50738, 0.55297, 0.50228, 0.49834, 0.52894),
        "diabetes": (0.47791, 0.53445, 0.47712, 0.49334, 0.48838),
        "splice": (0.14111, 0.54726, 0.11576, 0.11846, 0.13174),
    },
    "TabDPT": {
        "blood": (0.47938, 0.66893, None, 0.50810, 0.49175),
        "churn": (0.19633, 0.26275, 0.23065, 0.22606, 0.23572),
        "credit-g": (0.50336, 0.65663, 0.50218, 0.54437, 0.50422),
        "diabetes": (0.48536, 0.67438, 0.52959, 0.61478, 0.49799),
        "splice": (0.28422, 0.25887, 0.23713, 0.24625, 0.24405),
    },
    "TabICL": {
        "blood": (0.47673, 0.47733, None, 0.45935, 0.47831),
        "churn": (0.16524, 0.23588, 0.23588, 0.23420, 0.22772),
        "credit-g": (0.49084, 0.45653, 0.47919, 0.47919, 0.45653),
        "diabetes": (0.48057, 0.49693, 0.49693, 0.48454, 0.48977),
        "splice": (0.18245, 0.13800, 0.13800, 0.13966, 0.14066),
    },
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Tables 1, 4 and 5 of Bühler et al. (2025). The same command resumes where it stopped."""

    out: Path
    data: Path | None = None
    """A directory whose subdirectories have NAME.csv, with the target last. Default: OpenML."""
    model: str = "tabpfn-v2-original"
    """Its backbone selects the paper's table to print for comparison."""
    recipe: RecipeName = "paper"
    steps: int | None = None
    learning_rate: float | None = None
    tables: tuple[str, ...] = tuple(OPENML_IDS)
    splits: int = FOLD_COUNT
    scheduler: str | None = None


def reproduce_tables(options: Options) -> None:
    if unknown := set(options.tables) - set(OPENML_IDS):
        raise InputError(
            f"--tables must be among {format_items(OPENML_IDS)}, not {format_items(unknown)}."
        )
    backbone = load_model(options.model, "classification").backbone.name
    [family] = [name for name in PAPER_LOSSES if backbone.startswith(name.split()[0].lower())]
    files = {table: _get_table_file(options, table) for table in options.tables}
    results = pd.concat(
        {table: _compare_methods(options, table, file) for table, file in files.items()}
    )
    results.to_csv(options.out / RESULTS_FILE, index_label=["table", "method"])
    _plot_curves(options)

    measured_losses = results.log_loss.unstack(sort=False)
    paper_losses = pd.DataFrame(PAPER_LOSSES[family], [UNTUNED, "raw", *SYNTHETIC], dtype=float)[
        measured_losses.index
    ].T
    changes = (
        results.filter(like="change").dropna().apply(lambda row: format_interval(*row), axis=1)
    )
    claims = pd.DataFrame(
        {
            options.model: _count_claim_support(measured_losses),
            "the paper": _count_claim_support(paper_losses),
        }
    )
    for title, table in (
        (f"Test log-loss of {options.model}", measured_losses.T.round(4)),
        ("Its change from the untuned model (95% interval)", changes.unstack(0, sort=False)),
        (
            f"The paper's, with the official {family} and four hours for each run",
            paper_losses.T.round(4),
        ),
        ("Tables on which", claims),
    ):
        print(f"\n{title}\n{table.to_string()}")


def _get_table_file(options: Options, table: str) -> Path:
    if options.data:
        return find_public_file(options.data, table)
    if not (file := options.out / f"{table}.parquet").exists():
        x, y = fetch_openml(data_id=OPENML_IDS[table], as_frame=True, return_X_y=True)
        options.out.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(x).join(pd.Series(y)).to_parquet(file)
    return file


def _compare_methods(options: Options, table: str, file: Path) -> pd.DataFrame:
    """A comparison has one recipe, so the default recipe gets a second one on the same folds."""
    default_options = compare.Options(
        data=file,
        target=read_table(file).columns[-1],
        out=options.out / table / "default",
        max_rows=MAX_ROWS,
        model=options.model,
        splits=options.splits,
        scheduler=options.scheduler,
    )
    generator_results = _run_comparison(
        replace(
            default_options,
            out=options.out / table / "generators",
            recipe=options.recipe,
            # The paper's untuned and tuned models read the same columns.
            derived_columns=False,
            steps=options.steps,
            learning_rate=options.learning_rate,
        )
    )
    generator = "raw+teacher"
    default_results = _run_comparison(replace(default_options, generators=(generator,)))
    default_row = default_results.loc[[generator]].set_axis([DEFAULT_RECIPE])
    return pd.concat([generator_results, default_row])


def _run_comparison(options: compare.Options) -> pd.DataFrame:
    compare.compare(options)
    return pd.read_csv(options.out / RESULTS_FILE, index_col="method")


def _count_claim_support(losses: pd.DataFrame) -> dict[str, str]:
    margins = {
        f"{name} beats untuned": losses[UNTUNED] - losses[name] for name in ["raw", *SYNTHETIC]
    }
    margins |= {f"{name} beats raw": losses["raw"] - losses[name] for name in SYNTHETIC}
    margins["raw is the best"] = losses[[UNTUNED, *SYNTHETIC]].min(axis=1) - losses["raw"]
    return {claim: f"{(margin > 0).sum()} of {margin.count()}" for claim, margin in margins.items()}


def _plot_curves(options: Options) -> None:
    figure = Figure(figsize=(1.4 + 2.6 * len(options.tables), 3.2), layout="constrained")
    panels = figure.subplots(1, len(options.tables), squeeze=False)[0]
    for axes, table in zip(panels, options.tables, strict=True):
        curves = pd.read_csv(options.out / table / "generators" / CURVES_FILE)
        means = curves.pivot_table("validation_loss", "step", "method", sort=False)
        for method, curve in means.items():
            axes.plot(curve.dropna()[1:], label=method, **LINE_STYLES.get(str(method), {}))
        if len(means):
            axes.axhline(means.iloc[0].mean(), color="grey", linestyle="--", label=UNTUNED)
        axes.set(title=table, xlabel="step")
        axes.locator_params("x", integer=True, nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("validation log-loss, mean of the folds")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right upper", frameon=False)
    figure.savefig(options.out / "curves.png", dpi=110)


if __name__ == "__main__":
    run_command(Options, reproduce_tables)
