import numpy as np
import pytest

from jaxft import InputError, load_model
from jaxft.checkpoints.shared_trunk import write_shared_trunk
from jaxft.checkpoints.torch_io import read_safetensors, write_safetensors


@pytest.fixture(scope="module")
def models():
    classifier = load_model("mini")
    regressor = load_model("mini", "regression")
    blocks = {
        name: array for name, array in classifier.params.items() if name.startswith("blocks.")
    }
    regressor = regressor.replace(params=regressor.params | blocks)
    return {"classification": classifier, "regression": regressor}


@pytest.fixture
def path(models, tmp_path):
    write_shared_trunk(models, tmp_path / "joint.safetensors")
    return tmp_path / "joint.safetensors"


def test_round_trip_rounds_to_float16_and_stores_blocks_once(models, path):
    for task, model in models.items():
        loaded = load_model(path, task)
        expected = {name: array.astype("f2").astype("f4") for name, array in model.params.items()}
        assert (loaded.backbone, loaded.defaults) == (model.backbone, model.defaults)
        np.testing.assert_equal(loaded.params, expected)
        np.testing.assert_equal(loaded.borders, model.borders)
    keys = read_safetensors(path)["state_dict"]
    assert {key.partition("/")[0] for key in keys if "blocks." in key} == {"trunk"}


@pytest.mark.parametrize("key", ["bin_edges", "trunk/blocks.0.up.kernel"])
def test_load_model_names_missing_tensor(key, path):
    checkpoint = read_safetensors(path)
    del checkpoint["state_dict"][key]
    incomplete_path = path.with_stem("incomplete")
    write_safetensors(checkpoint, incomplete_path)
    with pytest.raises(InputError, match=key.removeprefix("trunk/")):
        load_model(incomplete_path, "regression")
