"""`python -m experiments.gtl.speed`"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from experiments.speed.processes import (
    get_peak_gigabytes,
    make_random_rows,
    run_in_subprocess,
)
from jaxft.cli import run_command
from jaxft.gtl.config import GTLConfig

if TYPE_CHECKING:
    import torch
    from transformers import LlamaForCausalLM

TORCH_BATCH_SIZE = 8
TRAINING_ROW_COUNT = 64
STEP_COUNT = 5
PROBABILITY_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Options:
    """CPU time of scoring and the train step beside transformers, in float32. Pin it to a core."""

    model: str = str(GTLConfig.model)
    features: int = 8
    rows: int = 32
    """Rows to score, with 8 demonstrations. With 0, only the train step is timed."""


class ScoringResult(NamedTuple):
    first_call_seconds: float
    seconds: float
    probabilities: np.ndarray
    prompts: list[list[int]]
    answer_tokens: list[int]


class TrainingPrompt(NamedTuple):
    tokens: list[int]
    # The weight of each token in the loss.
    weights: list[float]


def run_benchmark(options: Options) -> None:
    if options.rows:
        _compare_scoring(options)
    _compare_steps(options)


def measure_cpu_seconds[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Return the CPU time of `function`, which other processes barely affect, and its result."""
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def _compare_scoring(options: Options) -> None:
    scoring = run_in_subprocess(_time_jaxft_scoring, options)
    torch_seconds, torch_probabilities = run_in_subprocess(
        _time_torch_scoring, options.model, scoring.prompts, scoring.answer_tokens
    )
    max_abs_error = np.abs(scoring.probabilities - torch_probabilities).max()
    if max_abs_error > PROBABILITY_TOLERANCE:
        raise AssertionError(f"The probabilities differ by {max_abs_error}.")
    print(
        f"Scoring {len(scoring.prompts)} prompts of about {len(scoring.prompts[0])} tokens: "
        f"{scoring.seconds:.1f} s ({scoring.first_call_seconds:.1f} s the first time) against "
        f"{torch_seconds:.1f} s; {torch_seconds / scoring.seconds:.1f}x",
        flush=True,
    )


def _compare_steps(options: Options) -> None:
    seconds, gigabytes, batches = run_in_subprocess(_time_jaxft_steps, options)
    torch_seconds, torch_gigabytes = run_in_subprocess(_time_torch_steps, options.model, batches)
    print(
        f"A step on {len(batches[0])} prompts without demonstrations: {seconds:.2f} s in "
        f"{gigabytes:.1f} GB against {torch_seconds:.2f} s in {torch_gigabytes:.1f} GB; "
        f"{torch_seconds / seconds:.2f}x"
    )


def _make_table(options: Options, row_count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    x, y = make_random_rows(row_count, options.features, seed)
    return pd.DataFrame(10 * x).round(1).add_prefix("reading "), y


def _time_jaxft_scoring(options: Options) -> ScoringResult:
    from jaxft.gtl import GTLClassifier

    classifier = GTLClassifier(options.model, verbose=False)
    classifier.fit(*_make_table(options, TRAINING_ROW_COUNT, seed=0))
    x, _ = _make_table(options, options.rows, seed=1)
    first_call_seconds, _ = measure_cpu_seconds(lambda: classifier.predict_proba(x))
    seconds, probabilities = measure_cpu_seconds(lambda: classifier.predict_proba(x))
    tokenizer = classifier.model_.tokenizer
    prompts = [tokenizer.encode_prefix(prompt).tolist() for prompt in classifier.prompts(x)]
    answer_tokens = tokenizer.get_answer_tokens(2).tolist()
    return ScoringResult(first_call_seconds, seconds, probabilities, prompts, answer_tokens)


def _time_torch_scoring(
    name: str, prompts: list[list[int]], answer_tokens: list[int]
) -> tuple[float, np.ndarray]:
    import torch

    model = _load_torch_model(name)

    def score_batch(batch: list[list[int]]) -> np.ndarray:
        states = model.model(_pad_right(batch), use_cache=False).last_hidden_state
        last_states = states[range(len(batch)), [len(prompt) - 1 for prompt in batch]]
        return model.lm_head(last_states)[:, answer_tokens].softmax(dim=1).numpy()

    starts = range(0, len(prompts), TORCH_BATCH_SIZE)
    batches = [prompts[start : start + TORCH_BATCH_SIZE] for start in starts]
    with torch.inference_mode():
        return measure_cpu_seconds(lambda: np.concatenate(list(map(score_batch, batches))))


def _time_jaxft_steps(options: Options) -> tuple[float, float, list[list[TrainingPrompt]]]:
    """Return the seconds of a step, the peak gigabytes, and each step's packs as prompts."""
    from jaxft import configure_runtime
    from jaxft.config import Recipe
    from jaxft.data.episodes import make_endless_dataset
    from jaxft.gtl import GTLClassifier
    from jaxft.gtl.metadata import TableMetadata
    from jaxft.gtl.packing import Packs
    from jaxft.gtl.serialization import TokenizedTable
    from jaxft.gtl.training import make_pack_step
    from jaxft.models.llama import SHARED_SEGMENT

    configure_runtime()
    x, y = _make_table(options, TRAINING_ROW_COUNT, seed=0)
    classifier = GTLClassifier(options.model, verbose=False).fit(x, y)
    model = classifier.model_
    table = TokenizedTable.from_frame(
        TableMetadata.read(classifier.meta_), x, y, classifier.parse_options_, model.tokenizer
    )
    packs = Packs.from_tables([table], [0], 0, classifier.max_tokens)
    batch_size = classifier.packs_per_step
    recipe = Recipe(
        learning_rate=1e-5,
        steps=STEP_COUNT,
        episodes_per_step=batch_size,
        patience=0,
        steps_per_call=STEP_COUNT,
        precision="float32",
    )
    train_step = make_pack_step(model, packs.length, recipe)
    batches = list(make_endless_dataset(packs, batch_size)[:STEP_COUNT])
    state, _ = train_step.run_steps(train_step.init_state(), batches[:1])
    seconds, _ = measure_cpu_seconds(lambda: train_step.run_steps(state, batches))

    prompt_batches = [[] for _ in range(STEP_COUNT)]
    for index in range(STEP_COUNT * batch_size):
        pack = packs(index)
        segments = np.asarray(pack.layout.segments)
        weights = np.bincount(pack.target_indices, pack.target_weights, len(segments))
        for segment in range(SHARED_SEGMENT + 1, segments.max() + 1):
            mask = np.isin(segments, (SHARED_SEGMENT, segment))
            prompt = TrainingPrompt(pack.tokens[mask].tolist(), weights[mask].tolist())
            prompt_batches[index // batch_size].append(prompt)
    return seconds / STEP_COUNT, get_peak_gigabytes(), prompt_batches


def _time_torch_steps(name: str, batches: list[list[TrainingPrompt]]) -> tuple[float, float]:
    """As in jaxft, only scored tokens are projected to the vocabulary. There is no number head."""
    import torch

    model = _load_torch_model(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def run_step(prompts: list[TrainingPrompt]) -> None:
        tokens, weights = map(_pad_right, zip(*prompts, strict=True))
        is_scored = weights[:, 1:] > 0
        states = model.model(tokens, use_cache=False).last_hidden_state[:, :-1][is_scored]
        losses = torch.nn.functional.cross_entropy(
            model.lm_head(states), tokens[:, 1:][is_scored], reduction="none"
        )
        optimizer.zero_grad()
        (losses @ weights[:, 1:][is_scored]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    run_step(batches[0])
    seconds, _ = measure_cpu_seconds(lambda: list(map(run_step, batches)))
    return seconds / len(batches), get_peak_gigabytes()


# The quotes are for cloudpickle, which evaluates annotations to send a function to a subprocess.
def _load_torch_model(name: str) -> "LlamaForCausalLM":  # noqa: UP037
    import torch
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)


def _pad_right(sequences: Iterable[list]) -> "torch.Tensor":  # noqa: UP037
    """Causal attention needs no mask for padding on the right."""
    import torch

    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)


if __name__ == "__main__":
    run_command(Options, run_benchmark)
