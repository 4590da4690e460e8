import pytest

from convert.random_references import write_random_reference
from tests.models.references import TINY_CONFIGS


@pytest.fixture(scope="session")
def checkpoints(tiny_checkpoint, tmp_path_factory):
    """The path of a tiny random checkpoint of each backbone, by the model's name."""
    directory = tmp_path_factory.mktemp("references")
    return {"tabpfn-v2": tiny_checkpoint} | {
        name: write_random_reference(directory, name, **sizes)
        for name, sizes in TINY_CONFIGS.items()
    }
