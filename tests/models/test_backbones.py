"""TabICL and TabDPT against their PyTorch packages, on random parameters in official formats."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest
import torch
from scipy.special import softmax
from tabicl import TabICLClassifier

from convert import reference, to_flax, to_torch, torch_trainer
from convert.check_parity import generate_edge_cases
from convert.random_references import OFFICIAL_CONFIGS, write_random_reference
from jaxft import FinetunedClassifier, FinetunedRegressor, InputError, finetune, load, load_model
from jaxft.checkpoints import hub
from jaxft.cli import run_command
from jaxft.data.preprocessing import IDENTITY, View
from jaxft.data.scalers import fit_tabdpt_scaler
from jaxft.finetuning.ensemble import Member
from jaxft.generators.registry import GENERATORS
from jaxft.models.base import ComputeConfig, get_param_shapes
from jaxft.models.tabdpt import TabDPT11Config, TabDPT13Config
from jaxft.models.tabicl import TabICLConfig
from tests.gradients import compute_loss_and_gradients
from tests.models.references import (
    TINY_CONFIGS,
    TINY_TABICL,
    assert_gradients_match,
    assert_parity,
    compute_reference_logits,
    load_reference,
    make_inputs,
)
from tests.tables import make_churn_frame, make_episodes, make_numeric_table, make_price_data

TABICL_NAMES = "tabicl-v1", "tabicl-v2"
TABDPT_NAMES = "tabdpt-1.1", "tabdpt-1.3"
# A context of this size is padded to the same shape as that of `make_inputs`.
CONTEXT_ROW_COUNT = 90
mark_slow = partial(pytest.param, marks=pytest.mark.slow)


def predict_with_identity_view(checkpoint, x, y):
    """Fit the base model on the first rows, and predict the others without ensembling."""
    classifier = FinetunedClassifier(checkpoint, steps=0)
    classifier.fit(x[:CONTEXT_ROW_COUNT], y[:CONTEXT_ROW_COUNT])
    predictor = replace(classifier.run_.predictor, members=(Member(IDENTITY),))
    classifier.run_ = replace(classifier.run_, predictor=predictor)
    return classifier.predict_proba(x[CONTEXT_ROW_COUNT:])


def make_episode(model):
    feature_count = model.backbone.get_padded_feature_count(5)
    return make_episodes(make_numeric_table(80), feature_count=feature_count)(0)


@pytest.mark.parametrize("name", [*map(mark_slow, TABICL_NAMES), *TABDPT_NAMES])
def test_logits_match_reference_on_edge_cases(name, checkpoints):
    assert_parity(checkpoints[name])


@pytest.mark.parametrize("name", TABICL_NAMES)
def test_tabicl_logits_match_reference_on_edge_cases_of_one_shape(name, checkpoints):
    """TabICL compiles again for each number of non-constant features."""
    suffixes = "classes", "NaNs", "infinities"
    cases = [case for case in generate_edge_cases(10) if case.name.endswith(suffixes)]
    assert_parity(checkpoints[name], cases)


def test_tabdpt_regression_logits_match_reference_on_edge_cases(checkpoints):
    assert_parity(checkpoints["tabdpt-1.3"], task="regression")


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_logits_match_reference_at_official_size(name, tmp_path):
    checkpoint = write_random_reference(tmp_path, name)

    logits = load_model(checkpoint).logits(*make_inputs())

    expected = compute_reference_logits(checkpoint, *make_inputs())
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
    # Parity is vacuous unless the logits depend on the query.
    assert logits.std(axis=0).min() > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", hub.HUB_MODELS)
def test_logits_match_reference_on_official_checkpoints(name):
    checkpoint = hub.find_cached_file(hub.HUB_MODELS[name].classification)
    if checkpoint is None:
        pytest.skip(f"{name} is not in the Hugging Face cache")
    assert_parity(checkpoint)


@pytest.mark.parametrize(
    ("config", "param_count"),
    [(TabICLConfig(), 27_552_250), (TabDPT11Config(), 76.9e6), (TabDPT13Config(), 63.0e6)],
)
def test_default_config_has_released_parameter_count(config, param_count):
    actual = sum(map(np.prod, get_param_shapes(config).values()))
    assert actual == pytest.approx(param_count, rel=1e-3)


@pytest.mark.parametrize("name", TABDPT_NAMES)
def test_tabdpt_matches_reference_on_unscaled_nans_and_outliers(name, checkpoints):
    table = make_numeric_table(120)
    table.x[::7, 1] = np.nan
    table.x[[5, 110], 2] = 500
    inputs = table.x[:CONTEXT_ROW_COUNT], table.y[:CONTEXT_ROW_COUNT], table.x[CONTEXT_ROW_COUNT:]
    expected = compute_reference_logits(checkpoints[name], *inputs)
    np.testing.assert_allclose(load_model(checkpoints[name]).logits(*inputs), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "scan_layers"),
    [
        mark_slow("tabicl-v1", False),
        mark_slow("tabicl-v1", True),
        ("tabicl-v2", False),
        mark_slow("tabicl-v2", True),
        ("tabdpt-1.1", False),
        mark_slow("tabdpt-1.1", True),
        mark_slow("tabdpt-1.3", False),
        ("tabdpt-1.3", True),
    ],
)
def test_gradients_match_reference(name, scan_layers, checkpoints):
    model = load_model(checkpoints[name])
    network = load_reference(checkpoints[name])
    episode = make_episode(model)

    compute_config = ComputeConfig(scan_layers=scan_layers)
    _, gradients = compute_loss_and_gradients(model, episode, compute_config)
    arrays = episode.x_context, episode.y_context, episode.x_query, episode.y_query
    torch_trainer.compute_batch_loss(network, *(array[None] for array in arrays)).backward()

    assert_gradients_match(model.replace(params=gradients), network)


@pytest.mark.parametrize(
    "name", ["tabpfn-v2", "tabicl-v2", "tabdpt-1.3", *map(mark_slow, ("tabicl-v1", "tabdpt-1.1"))]
)
def test_detached_context_keeps_loss_and_changes_gradient(name, checkpoints):
    model = load_model(checkpoints[name])
    compute = partial(
        compute_loss_and_gradients, model, make_episode(model), ComputeConfig(scan_layers=True)
    )
    expected_loss, exact = compute()
    loss, detached = compute(detach_context=True)
    assert float(loss) == pytest.approx(float(expected_loss), abs=1e-5)
    norms = optax.tree.norm(exact) * optax.tree.norm(detached)
    assert 0 < optax.tree.vdot(exact, detached) / norms < 1 - 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_bfloat16_gradients_are_close_to_float32(name, checkpoints):
    model = load_model(checkpoints[name])
    episode = make_episode(model)
    _, exact = compute_loss_and_gradients(model, episode)
    _, rounded = compute_loss_and_gradients(model, episode, ComputeConfig(compute_dtype="bfloat16"))
    assert 0 < optax.tree.norm(optax.tree.sub(rounded, exact)) < 0.05 * optax.tree.norm(exact)


@pytest.mark.parametrize("name", TABICL_NAMES)
def test_identity_view_matches_tabicl_classifier(name, checkpoints):
    frame = make_churn_frame(120)
    frame["plan"] = frame.plan.str.lower()
    frame["constant"] = 1.5
    frame[list("abcd")] = make_numeric_table(120, feature_count=4).x
    frame.loc[[3, 110], "spend"] = 4000
    y = frame.pop("churn")
    no_ensembling = dict.fromkeys(
        ("norm_methods", "feat_shuffle_method", "class_shuffle_method"), "none"
    )
    torch_classifier = TabICLClassifier(
        1, model_path=checkpoints[name], device="cpu", use_amp=False, **no_ensembling
    )
    torch_classifier.fit(frame[:CONTEXT_ROW_COUNT], y[:CONTEXT_ROW_COUNT])

    actual = predict_with_identity_view(checkpoints[name], frame, y)

    expected = torch_classifier.predict_proba(frame[CONTEXT_ROW_COUNT:])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Skipping features", "ignore:Using TabDPT on CPU")
@pytest.mark.parametrize("name", TABDPT_NAMES)
def test_identity_view_matches_tabdpt_classifier(name, checkpoints):
    table = make_numeric_table(120)
    x = table.x * [1, 10, 100, 1, 1] + 50
    x[:, 1] = np.nan
    x[::7, 2] = np.nan
    x[[3, 110], 3] = 4000
    package = reference.import_tabdpt(load_model(checkpoints[name]).backbone.name)
    torch_classifier = package.TabDPTClassifier(
        model_weight_path=str(checkpoints[name]), device="cpu"
    )
    torch_classifier.fit(x[:CONTEXT_ROW_COUNT], table.y[:CONTEXT_ROW_COUNT])

    actual = predict_with_identity_view(checkpoints[name], x, table.y)

    expected = torch_classifier.predict_proba(x[CONTEXT_ROW_COUNT:])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_tabdpt_scaler_reduces_wide_table_to_principal_components():
    table = make_numeric_table(100, feature_count=40)
    fit_scaler = partial(fit_tabdpt_scaler, max_features=24)
    components = fit_scaler(table.x, table.categorical)(table.x)
    variances = np.linalg.eigvalsh(np.corrcoef(table.x.T))[::-1][:24]
    np.testing.assert_allclose(np.cov(components.T, ddof=0), np.diag(variances), atol=1e-9)
    view_components = View(2).fit(table, fit_scaler).transform(table.x)
    assert not np.allclose(view_components, components, atol=0.1)


def test_tabdpt_scaler_signs_do_not_depend_on_row_order():
    table = make_numeric_table(100, feature_count=40)
    # Opposite columns have loadings of equal magnitude.
    table.x[:, 1] = -table.x[:, 0]
    fit_scaler = partial(fit_tabdpt_scaler, categorical=table.categorical, max_features=24)
    expected = fit_scaler(table.x)(table.x)
    np.testing.assert_allclose(fit_scaler(table.x[::-1])(table.x), expected, atol=1e-6)


def test_tabdpt_predicts_wide_table_from_principal_components(checkpoints):
    checkpoint = checkpoints["tabdpt-1.1"]
    table = make_numeric_table(120, feature_count=40)
    scaler = fit_tabdpt_scaler(table.x[:CONTEXT_ROW_COUNT], table.categorical, max_features=24)
    x_context, x_query = np.split(scaler(table.x), [CONTEXT_ROW_COUNT])
    logits = compute_reference_logits(checkpoint, x_context, table.y[:CONTEXT_ROW_COUNT], x_query)

    actual = predict_with_identity_view(checkpoint, table.x, table.y)

    expected = softmax(logits / TabDPT11Config.temperature, axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_tabdpt_fine_tunes_on_wide_table(checkpoints):
    table = make_numeric_table(100, feature_count=40)
    classifier = FinetunedClassifier(checkpoints["tabdpt-1.1"], generator="raw", steps=5)
    probabilities = classifier.fit(table.x, table.y).predict_proba(table.x)
    history = classifier.metrics_["history"]
    assert history[-1]["step"] == 5
    assert history[-1]["validation_loss"] != history[0]["validation_loss"]
    np.testing.assert_allclose(probabilities.sum(axis=1), np.ones(100), atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("small_generators")
@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_finetune_reduces_loss_and_saves_run(name, generator, checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test_frame = make_churn_frame(60, seed=1)
    make_churn_frame(100).drop(columns="visits").to_csv("train.csv", index=False)
    test_frame.drop(columns="visits").to_csv("test.csv", index=False)
    arguments = (
        f"--data train.csv --target churn --test test.csv --out run --generator {generator} "
        f"--model {checkpoints[name]} --steps 40 --learning-rate 3e-3 --no-fallback --no-verbose"
    )

    run_command(finetune.Options, finetune.finetune, arguments.split())

    metrics = json.loads(Path("run/metrics.json").read_text())
    losses = [entry["train_loss"] for entry in metrics["history"][1:]]
    assert np.mean(losses[-3:]) < np.mean(losses[:3])
    scores = load("run").evaluate(test_frame.drop(columns="churn"), test_frame.churn)
    assert scores["kept"] == pytest.approx(metrics["verdict"]["test"]["kept"])
    assert scores["kept"] != scores["untuned"]


@pytest.mark.slow
def test_tabdpt_regressor_fine_tunes_and_saves_run(checkpoints, tmp_path):
    x, y = make_price_data()
    regressor = FinetunedRegressor(
        checkpoints["tabdpt-1.3"], generator="raw", steps=40, learning_rate=3e-3
    )
    regressor.fit(x, y).save(tmp_path / "run")
    assert regressor.verdict_["kept"] == "tuned"
    scores = regressor.verdict_["validation"]
    assert scores["tuned"]["log_loss"] < scores["untuned"]["log_loss"]
    assert scores["tuned"]["rmse"] < scores["untuned"]["rmse"]
    np.testing.assert_array_equal(load(tmp_path / "run").predict(x), regressor.predict(x))
    with pytest.raises(InputError, match=r"TabPFN v2.*to_torch"):
        regressor.export(tmp_path / "export")


@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_checkpoint_conversion_round_trip(name, checkpoints, tmp_path):
    original = checkpoints[name]
    restored = tmp_path / f"restored{original.suffix}"
    run_command(to_flax.Options, to_flax.convert, [str(original), str(tmp_path / "flax")])
    run_command(to_torch.Options, to_torch.convert, [str(tmp_path / "flax"), str(restored)])

    assert load_model(restored).compute_hash() == load_model(original).compute_hash()
    networks = [load_reference(path) for path in (restored, original)]
    state_dicts = [network.module.state_dict() for network in networks]
    torch.testing.assert_close(*state_dicts, rtol=1e-6, atol=0)
    logits = [reference.compute_logits(network, *make_inputs()) for network in networks]
    torch.testing.assert_close(*logits)


def test_load_model_recognizes_tabicl_v1_without_flags(checkpoints, tmp_path):
    checkpoint = torch.load(checkpoints["tabicl-v1"])
    for key in OFFICIAL_CONFIGS["tabicl-v1"].keys() - TINY_TABICL.keys():
        del checkpoint["config"][key]
    torch.save(checkpoint, tmp_path / "v1.ckpt")
    expected_hash = load_model(checkpoints["tabicl-v1"]).compute_hash()
    assert load_model(tmp_path / "v1.ckpt").compute_hash() == expected_hash


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("tabicl-v2", {"max_classes": 0, "num_quantiles": 1}, "num_quantiles=1; expected"),
        ("tabicl-v2", {"bias_free_ln": True}, "bias_free_ln=True, which is not supported"),
        ("tabicl-v2", {"norm_first": False}, "norm_first=False, which is not supported"),
        ("tabdpt-1.1", {}, "is for classification, and the task is regression"),
    ],
)
def test_load_model_rejects_unsupported_checkpoint(name, overrides, message, tmp_path):
    checkpoint = write_random_reference(tmp_path, name, **TINY_CONFIGS[name] | overrides)
    with pytest.raises(InputError, match=message):
        load_model(checkpoint, "regression")
