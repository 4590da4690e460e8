"""`python -m experiments.gtl.evaluation`"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from experiments.public_tables import read_public_table
from jaxft import FinetunedClassifier
from jaxft.baselines import fit_penalized_linear_model
from jaxft.checkpoints.run_layout import get_model_directory
from jaxft.cli import run_command
from jaxft.config import FinetuneConfig
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.schema import Schema
from jaxft.errors import InputError, format_items
from jaxft.gtl import GTLClassifier
from jaxft.gtl.__main__ import main
from jaxft.gtl.metadata import TableMetadata
from jaxft.gtl.run_metadata import read_run_metadata
from jaxft.gtl.serialization import sample_balanced_indices
from jaxft.gtl.validation import OWN_TABLES
from jaxft.storage import check_fingerprint, read_json, write_json

CORPUS = """chile-plebiscite cmc eucalyptus glass horse-colic house-votes hpc-jobs mushroom nursery
olive-oil orange-juice penguins titanic vehicle vertebral-column"""
TABLES = "bank", "blood", "calhousing", "car", "credit-g", "diabetes", "heart", "income", "jungle"
# TabLLM's labels, where the files have other targets.
LABELS = {"calhousing": lambda y: y.astype(float) > 179_700, "jungle": lambda y: y == "w"}
FINETUNING_SHOTS = 64
FINETUNED_TABLES = "blood", "car", "diabetes"
# Tables 1 and 2 of Zhang et al. (2023): LLaMA-2-7B after GTL, in the order of TABLES.
PAPER_AUROC = {
    0: (0.85, 0.72, 0.49, 0.71, 0.60, 0.82, 0.65, 0.78, 0.59),
    4: (0.85, 0.68, 0.72, 0.80, 0.59, 0.81, 0.71, 0.80, 0.56),
    8: (0.85, 0.68, 0.75, 0.81, 0.56, 0.83, 0.74, 0.81, 0.57),
    64: (0.86, 0.72, 0.78, 0.96, 0.70, 0.83, 0.88, 0.84, 0.69),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """AUROC on the TabLLM tables, before and after GTL. Repeat the command to resume it."""

    out: Path
    data: Path = Path("data")
    """A directory whose subdirectories have the tables as NAME.csv, with the target last."""
    model: str = str(GTLClassifier.model)
    steps: int = 200
    """Steps of GTL on the corpus. With 0, only the base model is scored."""
    shot_steps: int = 32
    """Steps of fine-tuning on 64 rows."""
    shots: tuple[int, ...] = tuple(PAPER_AUROC)
    """The numbers of labeled rows. 64 are tuned on, and any others are demonstrations."""
    draws: int = 3
    """Samples of labeled rows, over which each score is averaged."""
    test_rows: int = 200
    tables: tuple[str, ...] = TABLES
    corpus: tuple[str, ...] = tuple(CORPUS.split())
    validation_tables: tuple[str, ...] | None = None
    """As for the train command."""
    objective: Literal["answer", "paper"] = "answer"
    """The loss of GTL on the corpus."""
    fallback: bool = True
    """Keep the base model unless validation favours the weights after GTL."""


# From labeled rows and test rows to the probabilities of the sorted classes.
Method = Callable[[LabeledFrame, pd.DataFrame], np.ndarray]
# The number of labeled rows, the method, the table and the AUROC.
Score = tuple[int, str, str, float]


def run_evaluation(options: Options) -> None:
    if unknown := set(options.tables) - set(TABLES):
        raise InputError(f"--tables must be among {' '.join(TABLES)}, not {format_items(unknown)}.")
    names = options.tables + (options.corpus if options.steps else ())
    splits = {table: _split_table(options, table) for table in names}
    _bind_fingerprint(options)
    models = {"before": options.model}
    if options.steps:
        models["after"] = _train_on_corpus(options, {n: splits[n][0] for n in options.corpus})
    results = []
    for table in options.tables:
        for shots, name, method in _list_methods(table, models, options):
            aurocs = [
                _get_auroc(options, f"{table} {shots} {name}", method, splits[table], shots, seed)
                for seed in range(options.draws if shots else 1)
            ]
            results.append((shots, name, table, np.mean(aurocs)))
            print(*results[-1], flush=True)
        results += [
            (shots, "paper (7B)", table, row[TABLES.index(table)])
            for shots, row in PAPER_AUROC.items()
            if shots in options.shots
        ]
    _print_scores(results)
    if options.steps:
        print("Unseen rows of the tables that GTL trained on:")
        _print_scores(list(_score_own_tables(options, models, splits)))


def _print_scores(results: list[Score]) -> None:
    scores = pd.DataFrame(results, columns=["shots", "method", "table", "auroc"])
    scores = scores.pivot_table("auroc", ["shots", "method"], "table")
    print(scores.assign(mean=scores.mean(axis=1, skipna=False)).round(2).to_string())


def _score_own_tables(
    options: Options, models: dict[str, str], splits: dict[str, list[LabeledFrame]]
) -> Iterator[Score]:
    """Score without demonstrations. The labeled rows only give the draft that GTL had."""
    verdict = read_run_metadata(get_model_directory(Path(models["after"]))).verdict or {}
    for table in verdict["tables"][OWN_TABLES]:
        for name, model in models.items():
            classifier = GTLClassifier(model, demonstrations=0, verbose=False)
            method = partial(_predict_with_gtl, classifier)
            row_count = len(splits[table][0].y)
            key = f"{table} own {name}"
            yield 0, name, table, _get_auroc(options, key, method, splits[table], row_count, 0)


def _bind_fingerprint(options: Options) -> None:
    """Store the options that the scores depend on, or require that the stored ones match."""
    path = options.out / "evaluation.json"
    keys = "model", "steps", "shot_steps", "test_rows", "corpus", "validation_tables"
    keys += "objective", "fallback"
    fingerprint = {key: getattr(options, key) for key in keys}
    if path.exists():
        check_fingerprint(read_json(path), fingerprint, options.out, "an evaluation")
    write_json(path, fingerprint)


def _train_on_corpus(options: Options, tables: dict[str, LabeledFrame]) -> str:
    """Run GTL, which trains nothing if it has finished. Return the run's directory."""
    run_directory = options.out / "run"
    with TemporaryDirectory() as corpus:
        for name, rows in tables.items():
            rows.x.join(rows.y).to_csv(Path(corpus, f"{name}.csv"), index=False)
        flags = {
            "data": corpus,
            "out": run_directory,
            "model": options.model,
            "steps": options.steps,
            "objective": options.objective,
        }
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        arguments.append("--fallback" if options.fallback else "--no-fallback")
        if options.validation_tables is not None:
            arguments += ["--validation-tables", *options.validation_tables]
        main(["train", "--resume", *arguments])
    return str(run_directory)


def _split_table(options: Options, table: str) -> list[LabeledFrame]:
    """Return the training rows and the test rows, which are at most half."""
    rows = read_public_table(options.data, table)
    if table in LABELS:
        rows = replace(rows, y=LABELS[table](rows.y))
    row_count = len(rows.y)
    test_size = min(options.test_rows, row_count // 2)
    splits = train_test_split(
        np.arange(row_count), test_size=test_size, stratify=rows.y, random_state=0
    )
    return [rows.take(np.array(indices)) for indices in splits]


def _list_methods(
    table: str, models: dict[str, str], options: Options
) -> Iterator[tuple[int, str, Method]]:
    """Yield the number of labeled rows, the name and the function of each method."""
    metadata_path = Path(__file__).parent / "meta" / f"{table}.json"
    features = TableMetadata.read(metadata_path).features
    # A few rows cannot show that a column of 2, 4 and "more" is categorical.
    categorical = tuple(feature.name for feature in features if feature.type == "cat")
    for shots in options.shots:
        if shots == FINETUNING_SHOTS and table not in FINETUNED_TABLES:
            continue
        for name, model in models.items():
            classifier = GTLClassifier(model, metadata_path, max_tokens=4096, verbose=False)
            if shots == FINETUNING_SHOTS:
                classifier.set_params(steps=options.shot_steps)
            else:
                classifier.set_params(demonstrations=shots)
            yield shots, name, partial(_predict_with_gtl, classifier)
        if shots:
            yield shots, "mini", partial(_predict_with_mini, categorical)
            yield shots, "logistic regression", partial(_predict_with_linear_model, categorical)


def _predict_with_gtl(classifier: GTLClassifier, rows: LabeledFrame, x: pd.DataFrame) -> np.ndarray:
    fitted = classifier.fit(rows.x, rows.y) if len(rows.y) else classifier.fit()
    return fitted.predict_proba(x)


def _predict_with_mini(
    categorical: tuple[str, ...], rows: LabeledFrame, x: pd.DataFrame
) -> np.ndarray:
    classifier = FinetunedClassifier("mini", steps=0, categorical=categorical, verbose=False)
    return classifier.fit(rows.x, rows.y).predict_proba(x)


def _predict_with_linear_model(
    categorical: tuple[str, ...], rows: LabeledFrame, x: pd.DataFrame
) -> np.ndarray:
    schema = Schema.infer(rows, FinetuneConfig(categorical=categorical), "classification")
    return fit_penalized_linear_model(schema.encode(rows), 1.0)(schema.encode_features(x))


def _get_auroc(
    options: Options, key: str, method: Method, split: list[LabeledFrame], shots: int, seed: int
) -> float:
    """Read the stored score, or compute it. A `seed` gives every method the same labeled rows."""
    path = options.out / "scores" / f"{key} {seed}.json"
    if not path.exists():
        training, test = split
        classes, labels = np.unique(training.y, return_inverse=True)
        rows = training.take(sample_balanced_indices(labels, shots, np.random.default_rng(seed)))
        auroc = roc_auc_score(test.y.to_numpy()[:, None] == classes, method(rows, test.x))
        write_json(path, {"auroc": np.asarray(auroc).item()})
    return read_json(path)["auroc"]


if __name__ == "__main__":
    run_command(Options, run_evaluation)
