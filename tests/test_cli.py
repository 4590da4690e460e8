import pytest

from jaxft import finetune
from jaxft.cli import run_command


def test_help_shows_defaults_of_text_options_without_brackets(capsys):
    with pytest.raises(SystemExit):
        run_command(finetune.Options, finetune.finetune, ["--help"])
    output = capsys.readouterr().out
    assert "--positive-class STR" in output
    assert "['" not in output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], None), (["--positive-class", "None"], "None"), (["--positive-class", "01"], "01")],
)
def test_text_option_keeps_its_default_or_its_exact_text(arguments, expected):
    parsed = []
    run_command(finetune.Options, parsed.append, arguments)
    assert [options.positive_class for options in parsed] == [expected]
