"""The regressor and its histogram distribution."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

from jaxft import (
    FinetunedClassifier,
    FinetunedRegressor,
    InputError,
    fit_generator,
    load,
    load_model,
    save_model,
)
from jaxft.data.histogram import HistogramDistribution
from jaxft.generators.augment import Augment
from jaxft.generators.teacher import Teacher
from tests import small_generators
from tests.tables import make_price_data

X, Y = make_price_data(160)
X_TEST, Y_TEST = make_price_data(100, seed=2)
SYNTHETIC_GENERATORS = [
    pytest.param(small_generators.mixed(), id="mixed"),
    pytest.param(Teacher(), id="teacher"),
    pytest.param(small_generators.scm(), id="scm", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def make_regressor(tiny_regressor):
    defaults = {"model": tiny_regressor, "generator": "raw", "steps": 60, "learning_rate": 5e-3}
    return lambda **changes: FinetunedRegressor(**defaults | changes)


@pytest.fixture(scope="module")
def tuned(make_regressor):
    return make_regressor().fit(X, Y)


def test_converted_regressor_logits_match_tabpfn(tiny_regressor, tmp_path):
    from convert.check_parity import compute_logit_errors

    save_model(load_model(tiny_regressor), tmp_path / "converted")
    converted = load_model(tmp_path / "converted")
    assert max(compute_logit_errors(converted, tiny_regressor).values()) < 1e-4
    np.testing.assert_array_equal(converted.borders, load_model(tiny_regressor).borders)


def test_histogram_distribution_matches_tabpfn_including_tails():
    import torch
    from tabpfn.architectures.shared.bar_distribution import FullSupportBarDistribution

    rng = np.random.default_rng(0)
    mean = 50
    std = 4
    distribution = HistogramDistribution(np.sinh(np.linspace(-1, 1.3, 8)), mean, std)
    reference = FullSupportBarDistribution(torch.tensor(mean + std * distribution.bin_edges))
    logits = torch.tensor(rng.normal(size=(200, 7)))
    y = rng.normal(50, 5, 200)
    probabilities = logits.softmax(1).numpy()
    assert set(distribution.get_bin_indices(y)) == set(range(7))

    density, cdf = distribution.compute_density_and_cdf(probabilities, y)
    np.testing.assert_allclose(-np.log(density), reference(logits, torch.tensor(y)))
    expected_cdf = reference.cdf(logits, torch.tensor(y)[:, None])[:, 0]
    np.testing.assert_allclose(cdf, expected_cdf, atol=1e-12)
    np.testing.assert_allclose(distribution.mean(probabilities), reference.mean(logits))
    for level in (0.001, 0.1, 0.5, 0.9, 0.999):
        quantiles = distribution.quantile(probabilities, level)
        np.testing.assert_allclose(quantiles, reference.icdf(logits, level))


def test_tuning_learns_mean_and_calibrated_intervals(tuned, make_regressor):
    scores = tuned.evaluate(X_TEST, Y_TEST, record=True)
    predictions = tuned.predict(X_TEST)
    assert scores["kept"]["rmse"] == pytest.approx(root_mean_squared_error(Y_TEST, predictions))
    assert scores["kept"]["mae"] == pytest.approx(mean_absolute_error(Y_TEST, predictions))
    assert scores["untuned"]["rmse"] == pytest.approx(
        root_mean_squared_error(Y_TEST, make_regressor(steps=0).fit(X, Y).predict(X_TEST))
    )
    assert tuned.score(X_TEST, Y_TEST) > 0.6
    assert "Tuning helped: held-out RMSE" in tuned.summary()

    low, high = tuned.predict_quantiles(X_TEST, [0.1, 0.9]).T
    coverage = Y_TEST.between(low, high).mean()
    calibration = dict(zip(*scores["calibration"]["kept"].values(), strict=True))
    assert 0.6 < coverage == calibration[0.8] < 1


def test_saved_regressor_loads_and_has_report(tuned, tmp_path):
    tuned.save(tmp_path)
    loaded = load(tmp_path)
    assert isinstance(loaded, FinetunedRegressor)
    np.testing.assert_array_equal(loaded.predict_quantiles(X_TEST), tuned.predict_quantiles(X_TEST))
    assert "RMSE" in (tmp_path / "report.html").read_text()
    assert loaded.predict(X_TEST[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("scale", "shift", "dtype"),
    [
        pytest.param(1, 5000, "f4", marks=pytest.mark.slow),
        (0.05, 1e9, "f8"),
        pytest.param(1e-20, 0, "f8", marks=pytest.mark.slow),
    ],
)
def test_fit_is_equivariant_to_target_units(scale, shift, dtype, make_regressor, tuned):
    regressor = make_regressor().fit(X, (Y * scale + shift).astype(dtype))
    predictions = (regressor.predict(X_TEST) - shift) / scale
    np.testing.assert_allclose(predictions, tuned.predict(X_TEST), atol=0.02 * Y.std())


@pytest.mark.parametrize(
    "generator", ["raw", pytest.param(Augment(), id="augment"), *SYNTHETIC_GENERATORS]
)
@pytest.mark.filterwarnings("error", "ignore::jaxft.UnusualInputWarning")
def test_generator_trains_on_zero_inflated_target(generator, make_regressor):
    y = Y.where(Y.quantile(0.95) < Y, 0)
    regressor = make_regressor(generator=generator, steps=10, fallback=False).fit(X, y)
    assert np.isfinite([record["train_loss"] for record in regressor.metrics_["history"][1:]]).all()
    assert np.abs(regressor.predict_quantiles(X_TEST)).max() < 2 * y.max()


@pytest.mark.parametrize("generator", SYNTHETIC_GENERATORS)
def test_synthetic_targets_preserve_range_and_correlation(generator):
    sample = fit_generator(generator, X, Y, task="regression").sample(600, random_state=0)
    assert Y.min() <= sample.price.min() < sample.price.max() <= Y.max()
    assert sample.price.std() == pytest.approx(Y.std(), rel=0.6)
    assert 0.4 < stats.spearmanr(sample.spend, sample.price).statistic < 0.99


def test_random_targets_select_untuned_predictor(make_regressor):
    random_targets = np.random.default_rng(0).permutation(Y)
    assert make_regressor().fit(X, random_targets).verdict_["kept"] == "untuned"


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (X.plan, "the target 'plan' has"),
        (Y.astype(str).mask(Y.index == 3, "high"), r"'high' \(row 3\)"),
        (Y.mask(Y.index == 3, np.inf), "not a finite number"),
        (Y * 0, "only one value"),
    ],
)
def test_fit_rejects_invalid_target(y, message, make_regressor):
    with pytest.raises(InputError, match=message):
        make_regressor().fit(X, y)


def test_fit_rejects_checkpoint_of_other_task(tiny_checkpoint, tiny_regressor):
    with pytest.raises(InputError, match="is for classification"):
        FinetunedRegressor(tiny_checkpoint).fit(X, Y)
    with pytest.raises(InputError, match="is for regression"):
        FinetunedClassifier(tiny_regressor).fit(X, Y > 150)


def test_predict_quantiles_rejects_percentages(tuned):
    with pytest.raises(InputError, match="between 0 and 1"):
        tuned.predict_quantiles(X, [5, 95])
