import pytest

from jaxft.errors import IS_COMMAND


@pytest.fixture
def command_context():
    """Format options in messages as flags, as within a command."""
    token = IS_COMMAND.set(True)
    yield
    IS_COMMAND.reset(token)
