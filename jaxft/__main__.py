"""The `jaxft` command, which is also `python -m jaxft`."""

import argparse
from importlib import import_module

from jaxft.cli import run_command
from jaxft.version import VERSION

# Each is the module `jaxft.NAME`, with its flags in `Options` and a function NAME.
COMMANDS = {
    "finetune": "Fine-tune on a table, and report how good the model is.",
    "predict": "Predict the rows of a table with a run.",
    "evaluate": "Score a run on new labeled rows.",
    "distill": "Train a small student on a run, and save it as ONNX.",
    "compare": "Compare generators and baselines by cross-validation.",
    "gtl": "Predict from the meaning of columns, with a language model.",
}


def main(arguments: list[str] | None = None) -> None:
    """Run the subcommand in `arguments`, by default those of the process."""
    parser = argparse.ArgumentParser(
        "jaxft",
        description="Fine-tune tabular foundation models.",
        epilog="jaxft COMMAND --help lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, description in COMMANDS.items():
        subparsers.add_parser(name, help=description, add_help=False)
    namespace, flags = parser.parse_known_args(arguments)
    name = namespace.command
    if name == "gtl":
        import_module("jaxft.gtl.__main__").main(flags, "jaxft gtl")
    else:
        module = import_module(f"jaxft.{name}")
        run_command(module.Options, getattr(module, name), flags, f"jaxft {name}")


if __name__ == "__main__":
    main()
