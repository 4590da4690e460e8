"""The examples of the README and the docs, with tiny models in place of the real ones."""

import json
import re
import shlex
import shutil
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
import tyro

import jaxft
from jaxft.checkpoints import hub
from jaxft.checkpoints.hub import HUB_MODELS
from jaxft.cli import run_command
from jaxft.gtl import GTLClassifier, language_model
from jaxft.gtl import __main__ as gtl
from tests.language_models import write_language_model
from tests.tables import make_churn_frame, make_numeric_table, make_price_data

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")))}
# Commands with these need a cluster, a corpus or hours; other tests run them at a small size.
PARSE_ONLY = (
    "--scheduler",
    "experiments.",
    "check_parity",
    "tables/",
    "jaxft compare",
    "jaxft.compare",
)
X, PRICES = make_price_data()
Y = make_churn_frame().churn
TEST_FRAME = make_churn_frame(30, seed=1)


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def read_commands(page):
    """Yield the text, the module and the arguments of each Python command."""
    for line in "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = [word for word in shlex.split(line, comments=True) if word != "-m"]
        if words[:1] == ["jaxft"]:
            words = ["python", f"jaxft.{words[1]}", *words[2:]]
        # `test_guide` starts the service.
        if words[:1] == ["python"] and not words[1].endswith("serve.py"):
            module = import_module(words[1].removesuffix(".py").replace("/", "."))
            if hasattr(module, "__path__"):
                module = import_module(f"{words[1]}.__main__")
            yield line, module, words[2:]


def run_commands(page):
    for line, module, arguments in read_commands(page):
        if any(text in line for text in PARSE_ONLY):
            continue
        if module is gtl:
            gtl.main(arguments)
        else:
            name = module.__name__.rpartition(".")[2]
            function = module.convert if name.startswith("to_") else getattr(module, name)
            run_command(module.Options, function, arguments)


def run_examples(page, blocks=slice(None), **variables):
    """Execute the page's Python blocks in order, and return their global variables."""
    x_test = TEST_FRAME.drop(columns="churn")
    namespace = {"X": X, "y": Y, "prices": PRICES, "X_new": x_test[:9]} | variables
    namespace |= {"X_test": x_test, "y_test": TEST_FRAME.churn}
    for code in read_code_blocks(page, "python")[blocks]:
        exec(code, namespace)
    return SimpleNamespace(**namespace)


def read_metrics(run_directory):
    return json.loads(Path(run_directory, "metrics.json").read_text())


def read_new_rows():
    # "None" is a category of this table.
    return pd.read_csv("new.csv", keep_default_na=False, na_values=[""])


def assert_predictions_match_run(run_directory):
    new_rows = read_new_rows()
    expected = jaxft.load(run_directory).predict_proba(new_rows)
    predictions = pd.read_csv("predictions.csv")
    np.testing.assert_allclose(predictions[["proba_no", "proba_yes"]], expected, atol=1e-5)
    assert predictions.prediction.tolist() == np.array(["no", "yes"])[expected.argmax(1)].tolist()


@pytest.fixture
def working_directory(stub_models, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_checkpoint, "some.ckpt")
    table = X.assign(y=Y, price=PRICES)
    table.to_csv("train.csv", index=False)
    table.to_csv("table.csv", index=False)
    x, prices = make_price_data(30, seed=1)
    x.assign(y=TEST_FRAME.churn, price=prices).to_csv("labelled.csv", index=False)
    table[:9].rename_axis("id").to_csv("new.csv")


@pytest.fixture
def stub_language_model(working_directory, tmp_path, monkeypatch):
    directory = write_language_model(tmp_path / "general")
    monkeypatch.setattr(language_model, "_download_file", lambda _, name: directory / name)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if re.search("(?m)^(python|jaxft) ", "".join(read_code_blocks(p, "sh")))],
)
def test_commands_parse(page):
    for _, module, arguments in read_commands(page):
        assert tyro.cli(gtl.Command if module is gtl else module.Options, args=arguments)


def test_api_page_lists_every_public_name():
    table = PAGES["api"].read_text().partition("## Public names")[2]
    first_column = "".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_column)) == sorted(jaxft.__all__)


def test_api_examples(working_directory):
    example = run_examples("api")
    initial = example.model.params

    def compute_losses(train_step, params, optimizer):
        """Return the loss of the initial parameters and of `params`, on unseen batches."""
        states = [jaxft.init_train_state(each, optimizer) for each in (initial, params)]
        batches = list(example.batches[200:202])
        return [np.mean([train_step(s, batch)[1]["loss"] for batch in batches]) for s in states]

    np.testing.assert_allclose(example.cached_logits, example.logits, atol=1e-5)
    np.testing.assert_equal(jaxft.load_model("tuned").params, jax.device_get(example.params))
    for train_step, state, optimizer in (
        (example.train_step, example.state, example.optimizer),
        (example.brier_step, example.brier_state, example.optimizer),
        (example.head_step, example.head_state, example.head_optimizer),
        (example.train_step, example.mixed_state, example.optimizer),
    ):
        before, after = compute_losses(train_step, jaxft.get_eval_params(state), optimizer)
        assert after < before

    params = example.head_state.params
    changed = {name for name in initial if not np.array_equal(params[name], initial[name])}
    assert changed == {name for name in initial if name.startswith("head_")} != set()
    assert sorted(batch.features[0] for batch in example.mixed_batches[:4]) == [4, 6, 6, 6]

    direction = example.x_query.std(axis=0) * np.random.default_rng(0).normal(size=(89, 6))
    above, below = (
        example.apply(example.params, example.context, example.x_query + h * direction)[:, :3]
        for h in (1e-2, -1e-2)
    )
    slopes = (jax.nn.log_softmax(above) - jax.nn.log_softmax(below))[:, 0] / 2e-2
    expected = (example.saliency * direction).sum(axis=1)
    assert np.linalg.norm(slopes - expected) < 0.03 * np.linalg.norm(expected)

    result = example.result
    losses = {r.step: r.validation_loss for r in result.history if r.validation_loss is not None}
    assert result.best.step == min(losses, key=losses.get)
    # Restored arrays are committed to a device, for which the functions would compile again.
    variables = vars(example) | {
        "train_step": lambda *arguments: example.train_step(*jax.device_get(arguments)),
        "apply": lambda *arguments: example.apply(*jax.device_get(arguments)),
    }
    resumed = run_examples("api", slice(-2, -1), **variables).result
    # A record that was computed again would have another time.
    assert resumed.history[1] == result.history[1]
    np.testing.assert_equal(jax.device_get(resumed.state), jax.device_get(result.state))


@pytest.mark.slow
def test_readme_functional_example_lowers_the_loss(working_directory):
    example = run_examples("README", slice(1))
    initial_state = jaxft.init_train_state(example.model.params, example.optimizer)
    assert example.state.step == 10
    assert example.metrics["loss"] < example.train_step(initial_state, example.batch)[1]["loss"]
    assert example.logits.shape == (89, 10)


@pytest.mark.slow
def test_readme_estimator_example_saves_its_test_scores(working_directory):
    example = run_examples("README", slice(1, None))
    assert read_metrics("wine")["verdict"]["test"]["rows"] == 89
    x = example.X[1::2]
    np.testing.assert_equal(
        jaxft.load("wine").predict_proba(x), example.classifier.predict_proba(x)
    )


@pytest.mark.slow
def test_readme_commands(working_directory, capsys):
    run_commands("README")
    assert "300 held-out rows" in capsys.readouterr().out
    assert_predictions_match_run("run")


@pytest.mark.slow
def test_usage_commands(working_directory):
    run_commands("usage")
    assert read_metrics("run")["verdict"]["test"]["rows"] == 30
    assert len(read_metrics("run")["held_out_lines"]) == 24
    metrics = read_metrics("next")
    assert metrics["conditions"]["model"] == jaxft.load_model("run").compute_hash()
    assert metrics["recipe"]["episodes_per_step"] == 2
    assert metrics["recipe"]["weight_decay"] == 0
    predictions = pd.read_csv("predictions.csv")
    expected = jaxft.load("prices").predict_mean_and_quantiles(read_new_rows(), [0.1, 0.9])
    columns = ["prediction", "quantile_0.1", "quantile_0.9"]
    np.testing.assert_allclose(predictions[columns], expected, rtol=1e-5)


@pytest.mark.slow
def test_runs_commands_resume_and_export(working_directory, capsys, monkeypatch):
    [(_, finetune, flags), (_, export, export_flags)] = read_commands("runs")
    for _ in range(2):
        run_command(finetune.Options, finetune.finetune, [*flags, "--no-fallback"])
    assert capsys.readouterr().out.count("finished already") == 1
    # The export's notice names the official repository, which the stubs hide.
    monkeypatch.setattr(hub, "HUB_MODELS", HUB_MODELS)
    run_command(export.Options, export.export_run, export_flags)
    [exported] = Path("exported").glob("*.safetensors")
    np.testing.assert_equal(jaxft.load_model(exported).params, jaxft.load_model("run").params)


@pytest.mark.slow
def test_usage_examples(working_directory):
    example = run_examples("usage")
    np.testing.assert_equal(
        jaxft.load("run").predict_proba(example.X_new),
        example.classifier.predict_proba(example.X_new),
    )
    assert example.classifier.metrics_["recipe"]["learning_rate"] == 2e-4
    np.testing.assert_allclose(example.mean, example.regressor.predict(example.X_new), rtol=1e-5)
    assert (example.low < example.high).all()


def test_decisions_examples(working_directory, linear_network, monkeypatch):
    monkeypatch.setattr(jaxft, "FinetunedClassifier", partial(jaxft.FinetunedClassifier, steps=0))
    example = run_examples("decisions")
    assert example.classifier.threshold_ != 0.5
    new_rows = make_churn_frame(3000, seed=2).query("churn == 'yes'").drop(columns="churn")
    recall = np.mean(example.classifier.predict(new_rows) == "yes")
    # Two standard errors of a quantile of the positive training rows.
    assert recall == pytest.approx(0.8, abs=2 * np.sqrt(0.8 * 0.2 / (Y == "yes").sum()))
    assert sorted(example.importance.index) == sorted(X)
    # Shapley values add up to the prediction.
    totals = example.contributions.sum(axis=1) + example.explainer.expected_value
    np.testing.assert_allclose(totals, example.classifier.predict_proba(example.X_new[:3]))


@pytest.mark.slow
def test_serving_examples(working_directory):
    example = run_examples("serving")
    np.testing.assert_allclose(
        jaxft.Student.load("student").predict_proba(example.X_new),
        example.classifier.predict_proba(example.X_new),
        atol=0.05,
    )


@pytest.mark.slow
def test_generators_examples(working_directory):
    example = run_examples("generators")
    table = make_numeric_table()
    sample = example.Jitter().fit(table, None).sample(np.random.default_rng(0), 20)
    assert sample.x.shape == (20, 5)
    assert not np.isin(sample.x, table.x).any()
    frame = example.fitted.sample(1000, random_state=0)
    assert list(frame) == [*X, "churn"]
    assert set(frame.churn) == {"no", "yes"}


@pytest.mark.slow
def test_callback_example_receives_metrics(working_directory):
    records = []
    [code] = read_code_blocks("verdict", "python")
    wandb = SimpleNamespace(log=records.append)
    classifier = eval(code, {"FinetunedClassifier": jaxft.FinetunedClassifier, "wandb": wandb})
    classifier.fit(X, Y)
    assert [records[index]["step"] for index in (0, 1, -1)] == [0, 1, 5]
    assert set(records[-1]) == {"step", "seconds", "train_loss", "validation_loss"}


def test_models_commands_convert_without_loss(working_directory):
    run_commands("models")
    expected = jaxft.load_model("some.ckpt").params
    for path in ("converted", "back.safetensors"):
        np.testing.assert_equal(jaxft.load_model(path).params, expected)


def test_models_example_returns_a_column_for_each_class(working_directory):
    table = make_numeric_table()
    example = run_examples("models", x_context=table.x, y_context=table.y, x_query=table.x[:7])
    assert example.logits.shape == (7, 3)
    assert np.isfinite(example.logits).all()


@pytest.mark.slow
def test_gtl_commands(stub_language_model):
    run_commands("gtl")
    predictions = pd.read_csv("predictions.csv")
    assert predictions.id.tolist() == list(range(9))
    expected = GTLClassifier.load("run").predict_proba(read_new_rows())
    np.testing.assert_allclose(predictions[["proba_no", "proba_yes"]], expected, atol=1e-5)
    assert GTLClassifier.load("tuned").metrics_["history"][-1]["step"] == 30


@pytest.mark.slow
def test_gtl_examples(stub_language_model):
    gtl.main(["draft", "--data", "train.csv", "--target", "y", "--ignore", "price"])
    example = run_examples("gtl")
    np.testing.assert_allclose(
        GTLClassifier.load("run").predict_proba(example.X_new),
        example.classifier.predict_proba(example.X_new),
        atol=1e-6,
    )
    assert example.classifier.prompts(example.X_new)[0].rstrip().endswith("Answer:")
