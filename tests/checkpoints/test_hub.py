"""The real hub client, against a cache directory and a stub server on the loopback address."""

import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants

from jaxft import InputError, load_model
from jaxft.checkpoints import hub, loading

REVISION = "a" * 40
# This module copies the constant when it is imported.
ASSETS_CACHE = "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE"


@pytest.fixture
def server(tiny_checkpoint, tmp_path, monkeypatch):
    content = tiny_checkpoint.read_bytes()

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(f"{self.command} {self.path}")
            status = server.first_statuses.pop(0) if server.first_statuses else server.status
            if status is None:
                time.sleep(3 * constants.HF_HUB_ETAG_TIMEOUT)
                return
            self.send_response(status)
            for name, value in server.headers.items():
                self.send_header(name, value)
            self.send_header("ETag", '"tiny"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.requests = []
    server.status = 200
    # These precede `status`. None is a reply that comes too late.
    server.first_statuses = []
    server.headers = {"X-Repo-Commit": REVISION}
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(ASSETS_CACHE, str(tmp_path / "assets"))
    # Skips the client's waits between retries.
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    threading.Thread(
        target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
    ).start()
    yield server
    server.shutdown()
    server.server_close()


def test_hub_model_is_downloaded_and_converted_once(server, tiny_checkpoint, tmp_path, monkeypatch):
    expected = load_model(tiny_checkpoint).params
    np.testing.assert_equal(load_model("tabpfn-v2").params, expected)
    file = "tabpfn-v2-classifier-finetuned-zk73skhh.ckpt"
    assert f"GET /Prior-Labs/TabPFN-v2-clf/resolve/main/{file}" in server.requests
    assert list((tmp_path / "assets").rglob("_CHECKPOINT_METADATA"))

    server.requests.clear()
    monkeypatch.delattr(loading, "read_torch_file")
    np.testing.assert_equal(load_model("tabpfn-v2").params, expected)
    assert server.requests == []


def test_conversion_is_reused_under_glob_characters(server, tmp_path, monkeypatch):
    monkeypatch.setattr(ASSETS_CACHE, str(tmp_path / "assets [2027]"))
    expected = load_model("tabpfn-v2").params
    assert list((tmp_path / "assets [2027]").rglob("_CHECKPOINT_METADATA"))
    monkeypatch.delattr(loading, "read_torch_file")
    np.testing.assert_equal(load_model("tabpfn-v2").params, expected)


def test_corrupt_conversion_is_replaced(server, tmp_path, monkeypatch):
    expected = load_model("tabpfn-v2").params
    [metadata_path] = (tmp_path / "assets").rglob("_CHECKPOINT_METADATA")
    metadata = metadata_path.read_text()
    assert '"num_heads": 2' in metadata
    metadata_path.write_text(metadata.replace('"num_heads": 2', '"num_heads": 4'))
    assert load_model("tabpfn-v2").backbone.num_heads == 2
    monkeypatch.delattr(loading, "read_torch_file")
    np.testing.assert_equal(load_model("tabpfn-v2").params, expected)


def test_cached_file_is_loaded_without_requests(server, tiny_checkpoint, tmp_path):
    repository = tmp_path / "hub" / "models--Prior-Labs--TabPFN-v2-clf"
    snapshot = repository / "snapshots" / REVISION
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(REVISION)
    shutil.copy(tiny_checkpoint, snapshot / "tabpfn-v2-classifier.ckpt")

    assert load_model("tabpfn-v2-original").backbone.embed_dim == 32
    assert hub.find_cached_file(hub.HUB_MODELS["tabpfn-v2"].classification) is None
    assert server.requests == []


@pytest.mark.parametrize("status", [429, 503, None])
def test_download_survives_a_transient_failure(status, server, tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    server.first_statuses = [status]
    assert hub.fetch_checkpoint("tabpfn-v2").read_bytes() == tiny_checkpoint.read_bytes()
    assert not server.first_statuses


@pytest.mark.parametrize("status", [403, 503])
def test_download_error_names_the_status_and_lists_alternatives(status, server):
    server.status = status
    with pytest.raises(InputError, match=rf"(?s){status}.*model='small'.*local checkpoint"):
        load_model("tabpfn-v2")


def test_gated_repository_error_keeps_the_advice_of_the_hub(server):
    server.status = 403
    server.headers |= {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept the terms first."}
    with pytest.raises(InputError, match=r"(?s)gated repo.*Accept the terms first.*model='small'"):
        load_model("tabpfn-v2")


def test_cached_file_is_found_offline_after_a_new_commit(server, monkeypatch):
    expected = hub.fetch_checkpoint("tabpfn-v2")
    server.headers["X-Repo-Commit"] = "b" * 40
    assert hub.fetch_checkpoint("tabpfn-v2-original").parent.name == "b" * 40
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.fetch_checkpoint("tabpfn-v2") == expected
    with pytest.raises(InputError, match=r"(?s)offline.*model='small'"):
        hub.fetch_checkpoint("tabicl-v2")


@pytest.mark.parametrize("name", ["tabicl-v1.1", "tabdpt-1.1"])
def test_hub_model_without_regressor_is_rejected_before_download(name, server):
    with pytest.raises(InputError, match=rf"{name} supports only classification.*tabdpt-1\.3"):
        load_model(name, "regression")
    assert server.requests == []
