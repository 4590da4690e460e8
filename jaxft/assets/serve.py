"""Score records with the student in this directory. It needs only `pip install onnxruntime`.

`python serve.py [PORT]` answers a POST of one JSON record, or a list of them, on this machine only.
For production, import `score_records`, or give `serve:application` to a WSGI server.
"""

import json
import sys
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from wsgiref.simple_server import make_server

import numpy as np
import onnxruntime

DIRECTORY = Path(__file__).parent
DESCRIPTION = json.loads((DIRECTORY / "columns.json").read_text())
SESSION = onnxruntime.InferenceSession(str(DIRECTORY / "model.onnx"))
MAX_REQUEST_BYTES = 10**7


def convert_value(record: dict[str, Any], column: dict[str, Any]) -> Any:
    """Return the graph's input for one column of `record`. None is a missing value."""
    name = column["name"]
    if name not in record:
        raise ValueError(f"A record has no {name!r}. For a missing value, send null.")
    value = record[name]
    if column["type"] == "category":
        return convert_category(value, column["categories"])
    if value is None or value == "":
        return np.nan
    try:
        if column["type"] == "number":
            return float(value)
        date = datetime.fromisoformat(value)
        return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()  # noqa: UP017
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{name!r} must be a {column['type']}, not {value!r}.") from error


def convert_category(value: Any, categories: list[str]) -> str:
    """Return the category that `value` spells, as a number can be 1 or 1.0 and true can be TRUE."""
    if value is None:
        return ""
    if str(value) in categories:
        return str(value)
    matches = (each for each in categories if normalize_text(each) == normalize_text(str(value)))
    return next(matches, str(value))


def normalize_text(text: str) -> str:
    return text.strip().casefold().removesuffix(".0")


def score_records(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each record's `prediction`, `is_unusual` and, for a classifier, `probabilities`."""
    inputs = {
        column["input"]: np.array(
            [convert_value(record, column) for record in records],
            object if column["type"] == "category" else np.float64,
        )
        for column in DESCRIPTION["columns"]
    }
    names = [output.name for output in SESSION.get_outputs()]
    outputs = [np.asarray(output).tolist() for output in SESSION.run(names, inputs)]
    results = [dict(zip(names, row, strict=True)) for row in zip(*outputs, strict=True)]
    if classes := DESCRIPTION["classes"]:
        for result in results:
            result["probabilities"] = dict(zip(classes, result["probabilities"], strict=True))
    return results


def application(environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
    """The WSGI application. An invalid request gets status 400 and an `error`."""
    try:
        byte_count = int(environ.get("CONTENT_LENGTH") or 0)
        if not 0 < byte_count <= MAX_REQUEST_BYTES:
            raise ValueError(f"POST a JSON body of up to {MAX_REQUEST_BYTES} bytes.")
        body = json.loads(environ["wsgi.input"].read(byte_count))
        records = body if isinstance(body, list) else [body]
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("The body must be a JSON object, or a list of them.")
        results = score_records(records)
        status, response = "200 OK", results if isinstance(body, list) else results[0]
    except ValueError as error:
        status, response = "400 Bad Request", {"error": str(error)}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(response).encode() + b"\n"]


if __name__ == "__main__":
    with make_server(
        "127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000, application
    ) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
