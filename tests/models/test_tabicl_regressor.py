"""TabICL's regressor against its PyTorch package, and its fine-tuning with the pinball loss."""

import inspect
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from sklearn.metrics import mean_pinball_loss
from tabicl import TabICLRegressor
from tabicl._finetune.regressor import _pinball_loss
from tabicl._model.tabicl import TabICL

from convert import reference, to_torch
from convert.check_parity import generate_edge_cases
from convert.random_references import write_random_reference
from jaxft import FinetunedRegressor, InputError, load, load_model, make_context
from jaxft.checkpoints import hub
from jaxft.checkpoints.converters import from_checkpoint, to_checkpoint
from jaxft.cli import run_command
from jaxft.data.episodes import Episodes, EpisodeShape
from jaxft.data.preprocessing import DEFAULT_OPTIONS, IDENTITY
from jaxft.data.quantiles import BIN_EDGES, BIN_MEANS, get_quantile_levels
from jaxft.finetuning.ensemble import Member, Predictor
from jaxft.generators.base import TableSampler
from jaxft.generators.registry import GENERATORS
from jaxft.models.base import get_param_shapes
from jaxft.models.tabicl import TabICLRegressorConfig
from jaxft.training.losses import compute_pinball_loss
from tests.gradients import compute_loss_and_gradients
from tests.models.references import (
    TINY_TABICL,
    assert_gradients_match,
    assert_parity,
    compute_reference_logits,
    load_reference,
    make_inputs,
)
from tests.tables import encode_table, make_price_data

NAME = "tabicl-v2-regressor"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_random_reference(tmp_path_factory.mktemp("tabicl"), NAME, **TINY_TABICL)


def make_regression_inputs():
    x_context, _, x_query = make_inputs()
    return x_context, np.sin(x_context[:, 0]).astype(float), x_query


def make_episode():
    table = encode_table(*make_price_data(80), "regression")
    table = replace(table, x=np.nan_to_num(table.x))
    shape = EpisodeShape(row_count=80, feature_count=3, class_count=0)
    return Episodes(TableSampler((table,)), shape, seed=0, bin_edges=BIN_EDGES)(0)


def test_quantiles_match_reference_on_edge_cases_of_one_shape(checkpoint):
    cases = [case for case in generate_edge_cases(0) if case.name in ("NaNs", "infinities")]
    assert_parity(checkpoint, cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        TINY_TABICL
        | {
            "bias_free_ln": False,
            "num_quantiles": 9,
            "col_affine": True,
            "col_feature_group": False,
        },
    ],
)
def test_quantiles_match_reference_at_official_size_and_with_other_flags(sizes, tmp_path):
    checkpoint = write_random_reference(tmp_path, NAME, **sizes)
    quantiles = load_model(checkpoint).logits(*make_regression_inputs())
    expected = compute_reference_logits(checkpoint, *make_regression_inputs())
    np.testing.assert_allclose(quantiles, expected, atol=1e-4, rtol=0)
    # Parity is vacuous unless the quantiles depend on the query.
    assert quantiles.std(axis=0).mean() > 1e-2


@pytest.mark.slow
def test_quantiles_match_reference_on_official_checkpoint():
    checkpoint = hub.find_cached_file(hub.get_hub_file("tabicl-v2", "regression"))
    if checkpoint is None:
        pytest.skip("TabICL's regressor is not in the Hugging Face cache")
    assert_parity(checkpoint)


def test_hub_file_and_parameter_count_are_those_of_release():
    file = hub.get_hub_file("tabicl-v2", "regression")
    assert file.name == TabICLRegressor().checkpoint_version
    param_count = sum(map(np.prod, get_param_shapes(TabICLRegressorConfig()).values()))
    assert round(param_count, -5) == 28_500_000


def test_converter_reads_config_with_every_key_of_package(checkpoint):
    """The package passes a file's config to this constructor, so no file has other keys."""
    defaults = {key: value.default for key, value in inspect.signature(TabICL).parameters.items()}
    content = torch.load(checkpoint)
    tensors = {key: tensor.numpy() for key, tensor in content["state_dict"].items()}
    model = from_checkpoint({"config": defaults | content["config"], "state_dict": tensors})
    assert model.compute_hash() == load_model(checkpoint).compute_hash()
    assert from_checkpoint(to_checkpoint(model)).compute_hash() == model.compute_hash()


def test_apply_ignores_padded_targets(checkpoint):
    model = load_model(checkpoint)
    x_context, y_context, x_query = make_regression_inputs()
    expected = compute_reference_logits(checkpoint, x_context[:45], y_context[:45], x_query)
    y_context[45:] = np.nan
    context = make_context(x_context, y_context)._replace(row_count=np.int32(45))
    quantiles = jax.jit(model.apply)(model.params, context, x_query)
    np.testing.assert_allclose(quantiles, expected, atol=1e-4, rtol=0)


def test_identity_view_matches_tabicl_regressor(checkpoint):
    x_context, z, x_query = make_regression_inputs()
    y = 100 + 20 * z
    torch_regressor = TabICLRegressor(
        1, "none", "none", model_path=checkpoint, device="cpu", use_amp=False
    )
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    expected = torch_regressor.fit(x_context, y).predict(
        x_query,
    )
    table = encode_table(x_context, y, "regression")
    predictor = Predictor(load_model(checkpoint), table, (Member(IDENTITY),), DEFAULT_OPTIONS)

    actual = predictor.predict_mean_and_quantiles(x_query, levels)

    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-5 * y.std(), rtol=0)
    # jaxft interpolates between quantiles that are up to 2.5% of the mass apart.
    lower, upper = (
        torch_regressor.predict(x_query, "quantiles", [level + offset for level in levels])
        for offset in (-0.025, 0.025)
    )
    assert ((lower < actual[:, 1:]) & (actual[:, 1:] < upper)).all()


def test_loss_and_gradients_match_reference(checkpoint):
    model = load_model(checkpoint)
    network = load_reference(checkpoint)
    episode = make_episode()

    loss, gradients = compute_loss_and_gradients(model, episode)

    quantiles = reference.compute_logits(
        network, episode.x_context, episode.y_context, episode.x_query
    )
    targets = torch.tensor(BIN_MEANS[episode.query_outputs[:, 0]], dtype=torch.float32)
    expected_loss = _pinball_loss(quantiles, targets, network.module.quantile_dist.alpha_levels)
    expected_loss.backward()
    assert float(loss) == pytest.approx(expected_loss.item(), abs=1e-5)
    assert_gradients_match(model.replace(params=gradients), network)


def test_pinball_loss_weights_soft_targets_and_ignores_padding():
    rng = np.random.default_rng(0)
    quantiles = rng.normal(size=(16, 3)).astype(np.float32)
    bins = rng.integers(1500, 2500, (16, 2))
    weights = np.zeros((16, 2), np.float32)
    weights[:10] = rng.dirichlet([1, 1], 10)
    episode = make_episode()._replace(y_query=weights, query_outputs=bins)

    loss = compute_pinball_loss(jax.numpy.asarray(quantiles), episode)

    expected = [
        mean_pinball_loss(
            BIN_MEANS[bins].ravel(), column.repeat(2), sample_weight=weights.ravel(), alpha=level
        )
        for column, level in zip(quantiles.T, get_quantile_levels(3), strict=True)
    ]
    assert float(loss) == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.usefixtures("small_generators")
@pytest.mark.parametrize(
    "generator",
    [pytest.param(name, marks=[] if name == "raw" else pytest.mark.slow) for name in GENERATORS],
)
def test_finetuning_reduces_test_loss_and_run_converts_back(generator, checkpoint, tmp_path):
    x_test, y_test = make_price_data(seed=5)
    regressor = FinetunedRegressor(checkpoint, generator=generator, steps=40, learning_rate=3e-3)

    regressor.fit(*make_price_data()).save(tmp_path / "run")

    assert regressor.verdict_["kept"] == "tuned"
    scores = regressor.evaluate(x_test, y_test)
    assert scores["kept"]["log_loss"] < scores["untuned"]["log_loss"]
    assert scores["kept"]["rmse"] < scores["untuned"]["rmse"]
    expected = regressor.predict_mean_and_quantiles(x_test, [0.1, 0.9])
    actual = load(tmp_path / "run").predict_mean_and_quantiles(x_test, [0.1, 0.9])
    np.testing.assert_array_equal(actual, expected)

    with pytest.raises(InputError, match="to_torch"):
        regressor.export(tmp_path / "export")
    paths = [tmp_path / "run" / "model", tmp_path / "tuned.ckpt"]
    run_command(to_torch.Options, to_torch.convert, list(map(str, paths)))
    quantiles = load_model(paths[0]).logits(*make_regression_inputs())
    torch_quantiles = compute_reference_logits(paths[1], *make_regression_inputs())
    np.testing.assert_allclose(quantiles, torch_quantiles, atol=1e-4, rtol=0)
