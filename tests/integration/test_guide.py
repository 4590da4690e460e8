"""The guide's commands, from a file to a running service, with a stub in place of the network."""

import json
import re
import shlex
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxft
from jaxft.__main__ import COMMANDS, main
from tests.integration.test_docs import read_code_blocks, read_metrics
from tests.tables import make_mortality_frame

LINES = "".join(read_code_blocks("guide", "sh")).replace("\\\n", "").splitlines()
LATER_FRAME = make_mortality_frame(300, seed=1)
LATER_FRAME.loc[7, "age"] = 700


@pytest.fixture(autouse=True)
def working_directory(stub_models, linear_network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_mortality_frame(600).to_csv("patients.csv", index=False)
    LATER_FRAME.rename_axis("id").to_csv("later.csv")


def post_json(port, body):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", "/", body)
    with connection.getresponse() as response:
        return response.status, json.load(response)


def query_service(script, bodies):
    """Return the responses to `bodies`, and the packages that the service imported."""
    # A file, because a pipe would fill before the port is printed.
    with Path("imports.log").open("w") as log:
        command = [sys.executable, "-X", "importtime", script, "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                port = int(process.stdout.readline().rpartition(":")[2])
                responses = [post_json(port, body) for body in bodies]
            finally:
                process.terminate()
    return responses, set(re.findall(r"\| +(\w+)$", Path("imports.log").read_text(), re.MULTILINE))


def test_guide(capsys):
    fit, refit, predict, evaluate, distill, serve, curl = (
        shlex.split(line, comments=True) for line in LINES
    )
    # The stub has no weights to tune.
    main([*fit[1:], "--steps", "0"])
    verdict = read_metrics("run")["verdict"]
    assert re.match(r"AUC 0\.\d+ \(0\.\d+ to 0\.\d+\) on 120 held-out", capsys.readouterr().out)
    assert 0.8 <= verdict["estimate"]["decision"]["sensitivity"]["mean"] < 0.85
    assert next(iter(verdict["importance"]["columns"])) == "age"

    main(refit[1:])
    classifier = jaxft.load("run")
    assert classifier.threshold_ != verdict["decision"]["threshold"]
    assert classifier.verdict_["test"]["decision"]["threshold"] == classifier.threshold_
    assert classifier.verdict_["test"]["kept"] == verdict["test"]["kept"]

    # Without decision flags, the stored aim applies.
    main([*fit[1 : fit.index("--positive-class")], "--resume"])
    assert read_metrics("run")["verdict"] == classifier.verdict_

    main(predict[1:])
    predictions = pd.read_csv("predictions.csv", index_col="id")
    is_flagged = predictions.prediction == "yes"
    assert is_flagged.equals(predictions.proba_yes >= classifier.threshold_)
    assert predictions.input_warning.dropna().to_dict() == {7: "out of range: age"}

    capsys.readouterr()
    main(evaluate[1:])
    output, errors = capsys.readouterr()
    hits = is_flagged[LATER_FRAME.died == "yes"]
    assert re.search(rf"Actual 'yes' +{(~hits).sum()} +{hits.sum()}\n", output)
    assert "1 of 300 rows are unreliable" in errors
    assert read_metrics("run")["verdict"]["test"]["rows"] == 120

    main(distill[1:])
    record = json.loads(curl[-1])
    bodies = [curl[-1], json.dumps([record | {"age": 700}]), json.dumps(record | {"age": "old"})]
    [(_, result), (_, [unusual]), invalid], packages = query_service(serve[1], bodies)
    expected = classifier.predict_proba(record)[0]
    np.testing.assert_allclose(list(result["probabilities"].values()), expected, atol=0.02)
    assert result["prediction"] == classifier.predict(record)[0] == "yes"
    assert (result["is_unusual"], unusual["is_unusual"]) == (False, True)
    assert invalid == (400, {"error": "'age' must be a number, not 'old'."})
    assert "onnxruntime" in packages
    assert not {"jaxft", "jax", "pandas", "sklearn", "onnx"} & packages


def test_evaluate_records_new_rows_and_rejects_seen_rows(capsys):
    main(shlex.split("finetune --data patients.csv --target died --model mini --steps 0"))
    LATER_FRAME.rename(columns={"died": "outcome"}).to_csv("later.csv", sep=";", decimal=",")
    main(shlex.split("evaluate run --data later.csv --target outcome --importance --record"))
    with pytest.warns(jaxft.UnusualInputWarning):
        expected = jaxft.load("run").evaluate(LATER_FRAME, LATER_FRAME.died)
    assert read_metrics("run")["verdict"]["test"] == expected
    assert "Which columns matter" in Path("run/report.html").read_text()

    for arguments, message in (
        ("evaluate run --data patients.csv", "also training rows.*--no-detect-leakage"),
        ("evaluate run --data later.csv", "No column is named 'died'"),
        ("distill run --out run", "run exists already"),
        ("distill run --row-count 5", "--row-count"),
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="2"):
            main(arguments.split())
        assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_subcommand_has_its_own_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"jaxft {name}" in capsys.readouterr().out
