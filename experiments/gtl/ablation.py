"""`python -m experiments.gtl.ablation`"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PyTree
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.public_tables import read_public_table
from jaxft import configure_runtime, get_eval_params, init_train_state, make_train_step
from jaxft.cli import run_command
from jaxft.config import FinetuneConfig
from jaxft.data.table import Labels, Probabilities, pad_to_shape
from jaxft.gtl.config import GTLConfig
from jaxft.gtl.language_model import LanguageModel, load_language_model
from jaxft.gtl.losses import compute_answer_loss, compute_paper_loss, mask_answer_inputs
from jaxft.gtl.packing import Pack, Packs
from jaxft.gtl.serialization import (
    TokenizedRow,
    TokenizedTable,
    encode_answers,
    resolve_metadata,
    sample_balanced_indices,
)
from jaxft.gtl.training import LEARNING_RATE_SCALE
from jaxft.metrics import compute_row_aucs
from jaxft.models.base import ComputeConfig, Params, merge_params
from jaxft.models.llama import SHARED_SEGMENT, Layout, Llama, LlamaConfig
from jaxft.storage import read_json, write_json
from jaxft.training.optimizers import make_schedule_free_adamw, set_learning_rate
from jaxft.training.step import Loss

SHOTS = 64
STEPS = 32
States = Float[Array | np.ndarray, "*batch tokens embed_dim"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Tune the upper blocks on 64 rows, with one change at a time, and print the test AUROC."""

    out: Path
    """A directory for each draw's scores. Repeat the command to resume it."""
    data: Path = Path("data")
    """A directory whose subdirectories have the tables as NAME.csv, with the target last."""
    model: str = str(GTLConfig.model)
    table: str = "titanic"
    blocks: int = 4
    """The number of blocks to tune. The output of those below is computed once."""
    draws: int = 3
    """Samples of labeled rows."""
    test_rows: int = 120


class Variant(NamedTuple):
    name: str
    # True: the loss is the answer's cross-entropy among the digits alone.
    is_answer_only: bool = False
    rate_factor: float = 1
    # The steps after which the test rows are scored.
    steps: tuple[int, ...] = (STEPS,)
    # Whether to subtract the untuned model's mean logit of each digit.
    removes_prior: bool = False


VARIANTS = (
    Variant("paper", steps=(0, STEPS, 4 * STEPS)),
    Variant("paper, 10x rate", rate_factor=10),
    Variant("answer only", is_answer_only=True),
    Variant("answer only, no digit prior", is_answer_only=True, removes_prior=True),
)


class Example(NamedTuple):
    pack: Pack
    # The input of the first tuned block.
    states: States
    digit_offsets: Float[np.ndarray, "*batch classes"]


class SplitModel:
    """Frozen lower blocks, whose output is cached for each row, and trainable upper blocks."""

    def __init__(self, model: LanguageModel, block_count: int, class_count: int) -> None:
        lower_count = model.backbone.num_layers - block_count
        self._lower_config = replace(model.backbone, num_layers=lower_count)
        self._upper_config = replace(model.backbone, num_layers=block_count)
        self._params = jax.device_put(model.params)
        self._answer_tokens = model.tokenizer.get_answer_tokens(class_count)
        self._cache: dict[bytes, States] = {}
        self.trainable = {"number_head.kernel": self._params["number_head.kernel"]} | {
            name.replace(f"blocks.{lower_count + index}.", f"blocks.{index}."): value
            for index in range(block_count)
            for name, value in self._params.items()
            if name.startswith(f"blocks.{lower_count + index}.")
        }
        self._compute_outputs = jax.jit(self._compute_answer_outputs)

    def make_example(self, pack: Pack, digit_offsets: np.ndarray) -> Example:
        """Pair `pack` with the lower blocks' output, from the cache if it has every row."""
        segments = np.asarray(pack.layout.segments)
        masks = [segments == segment for segment in range(SHARED_SEGMENT, segments.max() + 1)]
        keys = [pack.tokens[mask].tobytes() for mask in masks]
        if not self._cache.keys() >= set(keys):
            states = _apply_lower_blocks(self._lower_config, self._params, pack.tokens, pack.layout)
            self._cache |= {k: np.asarray(states)[m] for k, m in zip(keys, masks, strict=True)}
        states = np.concatenate([self._cache[key] for key in keys])
        return Example(pack, pad_to_shape(states, len(segments), states.shape[1]), digit_offsets)

    def compute_loss(self, is_answer_only: bool, trainable: Params, example: Example) -> Loss:
        """Return the paper's loss, or the cross-entropy of the answers among the digits."""
        llama, states = self._apply_upper_blocks(trainable, example)
        if not is_answer_only:
            return compute_paper_loss(llama, states, example.pack)
        digits = jnp.asarray(self._answer_tokens)
        logits = llama.logits(states, digits) - example.digit_offsets
        return compute_answer_loss(logits, digits, example.pack)

    def compute_answer_outputs(self, trainable: Params, examples: Sequence[Example]) -> PyTree:
        """Return the hidden state and the digits' logits from which each row is answered."""
        outputs = []
        for example in examples:
            mask = np.asarray(mask_answer_inputs(example.pack.layout))
            outputs.append([np.asarray(a)[mask] for a in self._compute_outputs(trainable, example)])
        return tuple(map(np.concatenate, zip(*outputs, strict=True)))

    def _compute_answer_outputs(self, trainable: Params, example: Example) -> tuple[Array, Array]:
        llama, states = self._apply_upper_blocks(trainable, example)
        return states, llama.logits(states, jnp.asarray(self._answer_tokens))

    def _apply_upper_blocks(self, trainable: Params, example: Example) -> tuple[Llama, Array]:
        llama = merge_params(self._upper_config, ComputeConfig(), self._params | trainable)
        states, _ = llama.apply_blocks(example.states, example.pack.layout)
        return llama, llama.final_norm(states)


@partial(jax.jit, static_argnums=0)
def _apply_lower_blocks(
    config: LlamaConfig, params: Params, tokens: Array, layout: Layout
) -> Array:
    llama = merge_params(config, ComputeConfig(), params)
    return llama.apply_blocks(llama.embed(tokens), layout)[0]


def run_ablation(options: Options) -> None:
    configure_runtime()
    model = load_language_model(options.model)
    rows = read_public_table(options.data, options.table)
    metadata, _ = resolve_metadata(rows, FinetuneConfig(), None)
    answers = encode_answers(metadata, rows, rows.options)
    table = TokenizedTable.from_frame(metadata, rows.x, answers, rows.options, model.tokenizer)
    class_count = len(metadata.get_classes())
    split_model = SplitModel(model, options.blocks, class_count)
    all_packs = Packs.from_tables([table], [0], 0, GTLConfig.max_tokens, trim=False)
    optimizer = make_schedule_free_adamw(LEARNING_RATE_SCALE / model.backbone.embed_dim)
    train_steps = {
        is_answer_only: jax.jit(
            make_train_step(partial(split_model.compute_loss, is_answer_only), optimizer),
            donate_argnums=0,
        )
        for is_answer_only in (False, True)
    }
    no_offsets = np.zeros(class_count, np.float32)

    def make_examples(rows: list[TokenizedRow]) -> list[Example]:
        packs = []
        while rows:
            packs.append(all_packs.make_pack(table.instruction, [], rows))
            rows = rows[packs[-1].layout.segments.max() - SHARED_SEGMENT :]
        return [split_model.make_example(pack, no_offsets) for pack in packs]

    test_indices = sample_balanced_indices(answers, options.test_rows, np.random.default_rng(0))
    test_examples = make_examples([table.training_rows[index] for index in test_indices])
    candidates = np.delete(np.arange(len(answers)), test_indices)
    score = partial(_compute_auroc, answers[test_indices])

    def score_draw(seed: int) -> dict[str, float]:
        rng = np.random.default_rng(seed)
        indices = candidates[sample_balanced_indices(answers[candidates], SHOTS, rng)]
        training_rows = [table.training_rows[index] for index in indices]
        packs = replace(all_packs, tables=[replace(table, training_rows=training_rows)], seed=seed)
        examples = make_examples(training_rows)
        states, logits = split_model.compute_answer_outputs(split_model.trainable, examples)
        test_states, _ = split_model.compute_answer_outputs(split_model.trainable, test_examples)
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        scores = {
            "linear probe": score(probe.fit(states, answers[indices]).predict_proba(test_states))
        }
        for variant in VARIANTS:
            offsets = logits.mean(axis=0) if variant.removes_prior else no_offsets
            state = set_learning_rate(
                init_train_state(split_model.trainable, optimizer),
                variant.rate_factor * LEARNING_RATE_SCALE / model.backbone.embed_dim,
            )
            for step in range(max(variant.steps) + 1):
                if step in variant.steps:
                    params = get_eval_params(state) if step else split_model.trainable
                    _, test_logits = split_model.compute_answer_outputs(params, test_examples)
                    name = f"{variant.name}, {step} steps"
                    scores[name] = score(softmax(test_logits - offsets, axis=1))
                    print(seed, name, f"{scores[name]:.3f}", flush=True)
                size = GTLConfig.packs_per_step
                batch = [
                    split_model.make_example(packs(size * step + i), offsets) for i in range(size)
                ]
                batch = jax.tree.map(lambda *arrays: np.stack(arrays), *batch)
                state, _ = train_steps[variant.is_answer_only](state, batch)
        return scores

    results = {}
    for seed in range(options.draws):
        path = options.out / f"{options.table} {options.blocks} {options.test_rows} {seed}.json"
        if not path.exists():
            write_json(path, score_draw(seed))
        results[seed] = read_json(path)
    scores = pd.DataFrame(results)
    print(scores.assign(mean=scores.mean(axis=1)).round(2).to_string())


def _compute_auroc(answers: Labels, probabilities: Probabilities) -> float:
    return float(compute_row_aucs(probabilities, answers).mean())


if __name__ == "__main__":
    run_command(Options, run_ablation)
