import pytest

from tests.language_models import write_language_model


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return write_language_model(tmp_path_factory.mktemp("tiny-llama"))
