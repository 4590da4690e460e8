"""A language model in Hugging Face's format: loading it by name or path, and writing it."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.checkpoints.hub import HubFile, download
from jaxft.checkpoints.integrity import check_finite
from jaxft.checkpoints.mapping import KeyMapping, read_params, read_sizes
from jaxft.checkpoints.run_layout import GTL_METADATA_FILE
from jaxft.checkpoints.torch_io import read_safetensors, write_tensors
from jaxft.errors import InputError
from jaxft.gtl.run_metadata import verify_model_files
from jaxft.gtl.serialization import PromptTokenizer
from jaxft.models.base import Params
from jaxft.models.llama import LlamaConfig
from jaxft.storage import RESTORE_ADVICE, compute_hash, read_json, report_corruption

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "model.safetensors"
NUMBER_HEAD_KEY = "number_head.weight"
OUTPUT_LAYER_KEY = "lm_head.weight"
SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "embed_dim": "hidden_size",
    "mlp_dim": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_tokens": "max_position_embeddings",
}
# The defaults of `transformers` for keys that a config omits.
DEFAULT_SIZES = {
    "vocab_size": 32000,
    "embed_dim": 4096,
    "mlp_dim": 11008,
    "num_layers": 32,
    "num_heads": 32,
    "max_tokens": 2048,
}
SUPPORTED_VALUES = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
    "quantization_config": None,
}
KEY_MAPPING = KeyMapping(
    {
        "embed": "model.embed_tokens",
        "blocks": "model.layers",
        "final_norm": "model.norm",
        "unembed": "lm_head",
        "attention_norm": "input_layernorm",
        "feed_forward_norm": "post_attention_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "out": "self_attn.o_proj",
        "up_gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    }
)


# Returns the local path of the model's file with the given name, or raises InputError.
FileLocator = Callable[[str], Path]


@dataclass(frozen=True, eq=False)
class LanguageModel:
    backbone: LlamaConfig
    params: Params = field(repr=False)
    tokenizer: PromptTokenizer = field(repr=False)
    # The content of config.json.
    hub_config: dict[str, Any] = field(repr=False)

    def compute_hash(self) -> str:
        """Hash the architecture and the parameters, for a run's fingerprint."""
        config = self.backbone.hash_format.format_map(vars(self.backbone))
        return compute_hash(config.encode(), *(self.params[name] for name in sorted(self.params)))

    def write(self, directory: Path) -> None:
        """Create `directory`, with the model in float32, in the format of `transformers`."""
        directory.mkdir()
        dtypes = dict.fromkeys(self.hub_config.keys() & {"dtype", "torch_dtype"}, "float32")
        (directory / CONFIG_FILE).write_text(json.dumps(self.hub_config | dtypes, indent=2))
        (directory / TOKENIZER_FILE).write_text(self.tokenizer.json_text, encoding="utf-8")
        state_dict = KEY_MAPPING.to_state_dict(self.params)
        write_tensors(state_dict, directory / WEIGHTS_FILE, {"format": "pt"})


def load_language_model(model: str | os.PathLike[str]) -> LanguageModel:
    """Load a model from a directory, or from the hub by a name like HuggingFaceTB/SmolLM2-135M."""
    if Path(model, GTL_METADATA_FILE).is_file():
        return _load_run_model(Path(model))
    if Path(model).is_dir():
        return _read_model(partial(_get_local_file, Path(model)), str(model))
    if isinstance(model, str) and model.count("/") == 1 and model[0].isalnum():
        return _read_model(partial(_download_file, model), model)
    raise InputError(f"The model {str(model)!r} is neither a directory nor a name on the hub.")


def _load_run_model(directory: Path) -> LanguageModel:
    verify_model_files(directory)
    with report_corruption(directory):
        model = _read_model(partial(_get_local_file, directory), str(directory))
        check_finite(model.params)
    return model


def _read_model(locate_file: FileLocator, model_name: str) -> LanguageModel:
    hub_config = read_json(locate_file(CONFIG_FILE), RESTORE_ADVICE)
    config = _parse_config(hub_config, model_name)
    tokenizer = PromptTokenizer.from_file(locate_file(TOKENIZER_FILE))
    tensors = {NUMBER_HEAD_KEY: np.zeros((1, config.embed_dim), np.float32)}
    for path in _locate_weight_files(locate_file):
        tensors |= read_safetensors(path)["state_dict"]
    # Some files also store the rotary frequencies, and a copy of a tied embedding.
    tensors = {key: tensors[key] for key in tensors if not key.endswith("rotary_emb.inv_freq")}
    if config.tie_word_embeddings:
        tensors.pop(OUTPUT_LAYER_KEY, None)
    params = read_params(tensors, KEY_MAPPING.get_sources(config), {})
    return LanguageModel(config, params, tokenizer, hub_config)


def _get_local_file(directory: Path, name: str) -> Path:
    if not (directory / name).is_file():
        raise InputError(f"{directory} has no {name}.")
    return directory / name


def _download_file(repository: str, name: str) -> Path:
    return download(HubFile(repository, name), "Check the name, or pass a local directory.")


def _locate_weight_files(locate_file: FileLocator) -> list[Path]:
    """Return the single weights file, or else the shards that an index file lists."""
    try:
        return [locate_file(WEIGHTS_FILE)]
    except InputError as single_file_error:
        try:
            index = read_json(locate_file(f"{WEIGHTS_FILE}.index.json"))
        except InputError:
            raise single_file_error from None
    return [locate_file(name) for name in sorted(set(index["weight_map"].values()))]


def _parse_config(hub_config: dict[str, Any], model_name: str) -> LlamaConfig:
    rotary = hub_config.get("rope_parameters") or hub_config.get("rope_scaling") or {}
    values = {key: value for key, value in (hub_config | rotary).items() if value is not None}
    values.setdefault("rope_type", rotary.get("type", "default"))
    for key, supported_value in SUPPORTED_VALUES.items():
        if values.get(key, supported_value) != supported_value:
            raise InputError(
                f"{model_name} has {key}={values[key]!r}; jaxft reads only plain LLaMA-type "
                f"decoders, with {key}={supported_value!r}."
            )
    sizes = DEFAULT_SIZES | read_sizes(values, SIZE_KEYS)
    sizes.setdefault("num_kv_heads", sizes["num_heads"])
    sizes.setdefault("head_dim", sizes["embed_dim"] // sizes["num_heads"])
    return LlamaConfig(
        **sizes,
        rotary_base=float(values.get("rope_theta", 10_000)),
        norm_epsilon=float(values.get("rms_norm_eps", 1e-6)),
        tie_word_embeddings=bool(values.get("tie_word_embeddings", False)),
    )
