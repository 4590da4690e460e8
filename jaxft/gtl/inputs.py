"""The resolved options of a fit, and the loading of its base model."""

from dataclasses import dataclass

from jaxft import runtime
from jaxft.config import FinetuneConfig
from jaxft.gtl.config import GTLConfig
from jaxft.gtl.language_model import LanguageModel, load_language_model
from jaxft.gtl.saved_run import resolve_model_directory
from jaxft.training.checkpointing import Checkpointer
from jaxft.training.progress import ProgressDisplay
from jaxft.training.run_directory import RunDirectory


@dataclass(frozen=True, kw_only=True)
class GTLInputs:
    """Everything that a fit needs except its rows.

    Attributes:
        config: The validated options.
        data_config: The options for reading tables, as the run to resume had them.
        seed: `config.random_state`, or a random seed if that is None.
        display: Shows messages and progress.
        checkpointer: Saves and restores the progress of training.
        directory: A command's output directory. If its run has finished, training is skipped.
        is_unvalidated: Whether this resumes a run of release 0.1.0, which selects no step.
    """

    config: GTLConfig
    data_config: FinetuneConfig
    seed: int
    display: ProgressDisplay
    checkpointer: Checkpointer | None
    directory: RunDirectory | None
    is_unvalidated: bool


def prepare_inputs(
    config: GTLConfig,
    *,
    checkpointer: Checkpointer | None = None,
    directory: RunDirectory | None = None,
) -> GTLInputs:
    """Validate `config` and resolve it. To resume, pass `checkpointer` or `directory`."""
    config = config.validate()
    source = directory or checkpointer
    stored = source.read_fingerprint() if source else None
    has_old_options = config.objective in (None, "paper") and config.fallback
    data_config = (
        config.to_data_config().with_options(random_state=config.random_state).adopt_stored(stored)
    )
    return GTLInputs(
        config=config,
        data_config=data_config,
        seed=data_config.draw_seed(),
        display=ProgressDisplay(verbose=config.verbose, callback=config.callback),
        checkpointer=directory.checkpointer if directory else checkpointer,
        directory=directory,
        is_unvalidated=bool(stored and "objective" not in stored and has_old_options),
    )


def load_base_model(inputs: GTLInputs) -> LanguageModel:
    """Load the model to tune, and log its name and the device."""
    model = load_language_model(resolve_model_directory(inputs.config.model))
    inputs.display.log(f"Model: {inputs.config.model}. Device: {runtime.describe_device()}.")
    return model
