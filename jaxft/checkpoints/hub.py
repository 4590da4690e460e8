"""The official checkpoints on the Hugging Face hub."""

import re
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.file_download import repo_folder_name

from jaxft.config import Task, TuningDefaults
from jaxft.errors import InputError, format_items, format_option


class HubFile(NamedTuple):
    repository: str
    name: str


class HubModel(NamedTuple):
    classification: HubFile
    regression: HubFile | None = None
    defaults: TuningDefaults = TuningDefaults()


TABPFN = "Prior-Labs/TabPFN-v2-clf"
TABICL = "jingang/TabICL"
TABDPT = "Layer6/TabDPT"
TABPFN_REGRESSOR = HubFile("Prior-Labs/TabPFN-v2-reg", "tabpfn-v2-regressor.ckpt")
TABDPT_1_3 = HubFile(TABDPT, "tabdpt1_3.safetensors")
# Adam changes each parameter by about the learning rate, so an update grows with a layer's width.
WIDE_MODEL_DEFAULTS = TuningDefaults(learning_rate=3e-6)
HUB_MODELS = {
    "tabpfn-v2": HubModel(
        HubFile(TABPFN, "tabpfn-v2-classifier-finetuned-zk73skhh.ckpt"), TABPFN_REGRESSOR
    ),
    "tabpfn-v2-original": HubModel(HubFile(TABPFN, "tabpfn-v2-classifier.ckpt"), TABPFN_REGRESSOR),
    "tabicl-v1": HubModel(HubFile(TABICL, "tabicl-classifier-v1-20250208.ckpt")),
    "tabicl-v1.1": HubModel(HubFile(TABICL, "tabicl-classifier-v1.1-20250506.ckpt")),
    "tabicl-v2": HubModel(
        HubFile(TABICL, "tabicl-classifier-v2-20260212.ckpt"),
        HubFile(TABICL, "tabicl-regressor-v2-20260212.ckpt"),
    ),
    "tabdpt-1.1": HubModel(HubFile(TABDPT, "tabdpt1_1.safetensors"), defaults=WIDE_MODEL_DEFAULTS),
    "tabdpt-1.3": HubModel(TABDPT_1_3, TABDPT_1_3, defaults=WIDE_MODEL_DEFAULTS),
}


def get_hub_file(name: str, task: Task) -> HubFile:
    """Return the checkpoint of the model `name` for `task`."""
    if file := getattr(HUB_MODELS[name], task):
        return file
    regressors = [name for name, model in HUB_MODELS.items() if model.regression]
    raise InputError(
        f"In jaxft, {name} supports only classification. For regression, use "
        f"{format_items(regressors)}."
    )


def fetch_checkpoint(name: str, task: Task = "classification") -> Path:
    """Return the local path of the checkpoint of the model `name`, downloading it if necessary."""
    advice = (
        f"Use {format_option('model', 'small')}, which is embedded, or "
        f"{format_option('model', 'PATH')} with a local checkpoint."
    )
    return download(get_hub_file(name, task), advice)


def download(file: HubFile, advice: str) -> Path:
    """Return the path of `file` in the hub's cache. A failed download's message has `advice`."""
    try:
        return find_cached_file(file) or Path(huggingface_hub.hf_hub_download(*file))
    except Exception as error:  # The errors are those of whichever HTTP client the hub uses.
        # This one says only that the file is not cached, and its cause says why it stays so.
        is_wrapper = isinstance(error, LocalEntryNotFoundError) and error.__cause__
        cause = error.__cause__ if is_wrapper else error
        description = re.sub(r"\n+", "\n", str(cause).strip()) or type(cause).__name__
        raise InputError(
            f"Could not download {file.name} from {file.repository}: {description}\n{advice}"
        ) from error


def get_conversion_directory(name: str, task: Task, file: Path) -> Path:
    """Return the cache directory for the conversion of `file`, which depends on its revision."""
    repository = get_hub_file(name, task).repository
    revision = file.parent.name
    return huggingface_hub.cached_assets_path("jaxft", repository, revision) / f"{file.stem}-{task}"


def find_cached_file(file: HubFile) -> Path | None:
    """Return the path of `file` in the hub's cache, or None, without a network request."""
    path = huggingface_hub.try_to_load_from_cache(*file)
    if isinstance(path, str):
        return Path(path)
    # Downloading another file moves `main` to a new commit, whose snapshot lacks this one.
    repository = repo_folder_name(repo_id=file.repository, repo_type="model")
    snapshots = Path(huggingface_hub.constants.HF_HUB_CACHE, repository, "snapshots")
    paths = [snapshot / file.name for snapshot in snapshots.glob("*")]
    return max(filter(Path.is_file, paths), key=lambda path: path.stat().st_mtime, default=None)
