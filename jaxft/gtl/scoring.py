"""Class probabilities. All the rows share one key/value cache of their common prefix."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int
from scipy.special import softmax

from jaxft.data.table import Probabilities, pad_to_shape
from jaxft.gtl.answer_head import ValueStates
from jaxft.gtl.language_model import LanguageModel
from jaxft.gtl.packing import count_fitting_demonstrations, make_segment_layout, round_up
from jaxft.gtl.serialization import Tokens, format_instruction
from jaxft.gtl.task import PredictionTask
from jaxft.models.base import (
    INFERENCE_CONFIG,
    ComputeConfig,
    Params,
    jit_highest_precision,
    merge_params,
)
from jaxft.models.llama import SHARED_SEGMENT, Layout, LlamaConfig, Prefix
from jaxft.progress import track_progress

# The number of rows that are held as text and tokens at one time.
ROW_CHUNK_SIZE = 4096
# Prefixes and batches are padded to multiples of these lengths, so that few shapes compile.
PREFIX_MULTIPLE = 128
BATCH_MULTIPLE = 64
# Shorter batches have inefficient matrix products. Longer ones waste attention on masked tokens.
MIN_BATCH_LENGTH = 320
BATCH_LENGTH_CHOICES = 4


class DroppedDemonstrationsWarning(UserWarning):
    """Some prompts are too long for all the demonstrations."""


class RowOutput(NamedTuple):
    """What the model computes for the row at position `row_index` of a frame."""

    row_index: int
    digit_logits: Float[np.ndarray, " classes"]
    # The mean hidden state of each value's tokens, concatenated.
    value_states: Float[np.ndarray, " inputs"]


def predict_probabilities(
    model: LanguageModel, task: PredictionTask, frame: pd.DataFrame
) -> Probabilities:
    """Return probabilities of shape (rows, classes), in the order of `task.sorted_classes`."""
    return predict_answers(model, task, frame)[:, task.answer_order]


def predict_answers(
    model: LanguageModel, task: PredictionTask, frame: pd.DataFrame
) -> Probabilities:
    """Return probabilities of shape (rows, classes), in the order of the answers' digits."""
    logits = np.empty((len(frame), len(task.answer_order)))
    for index, digit_logits, value_states in _iterate_outputs(model, task, frame):
        logits[index] = task.head.compute_logits(value_states) if task.head else digit_logits
    return softmax(logits, axis=1)


def compute_value_states(
    model: LanguageModel, task: PredictionTask, frame: pd.DataFrame
) -> ValueStates:
    """Return the input of an answer head for each row of `frame`."""
    input_count = len(task.metadata.features) * model.backbone.embed_dim
    states = np.empty((len(frame), input_count), np.float32)
    for output in _iterate_outputs(model, task, frame):
        states[output.row_index] = output.value_states
    return states


def _iterate_outputs(
    model: LanguageModel, task: PredictionTask, frame: pd.DataFrame
) -> Iterator[RowOutput]:
    """Each row gets as many demonstrations as fit with it, so no row depends on another."""
    tokenizer = model.tokenizer
    max_tokens = min(task.max_tokens, model.backbone.max_tokens)
    instruction = tokenizer.encode_prefix(format_instruction(task.metadata))
    demonstrations = tokenizer.encode_continuations(task.demonstrations)
    answer_tokens = tokenizer.get_answer_tokens(len(task.answer_order))
    params = jax.device_put(model.params)
    for start in range(0, len(frame), ROW_CHUNK_SIZE):
        chunk = frame.iloc[start : start + ROW_CHUNK_SIZE]
        rows = tokenizer.locate_values(task.serialize_queries(chunk))
        counts = [
            count_fitting_demonstrations(instruction, demonstrations, len(tokens), max_tokens)
            for tokens, _ in rows
        ]
        for count in sorted(set(counts)):
            indices = np.flatnonzero(np.equal(counts, count))
            if count < len(demonstrations):
                warnings.warn(
                    f"For {len(indices)} rows, only {count} of the {len(demonstrations)} "
                    f"demonstrations fit within {max_tokens:,} tokens.",
                    DroppedDemonstrationsWarning,
                    stacklevel=5,
                )
            prefix = np.concatenate([instruction, *demonstrations[:count]])
            # Drop the placeholder answer.
            queries = [rows[index][0][:-1] for index in indices]
            masks = [rows[index][1][:, :-1] for index in indices]
            # The prefix's states are not returned, so it ends before the first value.
            first_value_index = min(int(mask.sum(axis=0).astype(bool).argmax()) for mask in masks)
            common_length = min(_count_common_tokens(queries), first_value_index)
            outputs = _run_queries(
                model.backbone,
                params,
                np.r_[prefix, queries[0][:common_length]],
                [query[common_length:] for query in queries],
                answer_tokens,
            )
            for index, mask, (states, logits) in zip(indices, masks, outputs, strict=True):
                weights = mask / np.maximum(mask.sum(axis=1, keepdims=True), 1)
                value_states = weights[:, common_length:] @ states
                yield RowOutput(start + int(index), logits, value_states.ravel())


def _run_queries(
    config: LlamaConfig,
    params: Params,
    prefix: Tokens,
    queries: Sequence[Tokens],
    answer_tokens: Tokens,
) -> Iterator[tuple[Float[np.ndarray, "_tokens embed_dim"], Float[np.ndarray, " classes"]]]:
    """Yield the hidden states of each query after `prefix`, and the logits of `answer_tokens`."""
    padded_length = round_up(len(prefix), PREFIX_MULTIPLE)
    prefix_layout = make_segment_layout(len(prefix), [], padded_length)
    prefix_cache = _prefill(config, params, pad_to_shape(prefix, padded_length), prefix_layout)
    batch_length = _choose_batch_length(queries)
    for batch in track_progress(list(_split_into_batches(queries, batch_length)), "batches"):
        lengths = [len(query) for query in batch]
        layout = make_segment_layout(0, lengths, batch_length, offset=len(prefix))
        tokens = pad_to_shape(np.concatenate(batch), batch_length)
        states, logits = jax.device_get(
            _compute_outputs(config, params, prefix_cache, tokens, layout, answer_tokens)
        )
        for length, end in zip(lengths, np.cumsum(lengths), strict=True):
            yield states[end - length : end], logits[end - 1]


def _count_common_tokens(queries: Sequence[Tokens]) -> int:
    """Return the length of the longest common prefix that leaves every query a token."""
    max_length = min(map(len, queries)) - 1
    prefixes = np.stack([query[:max_length] for query in queries])
    return int((prefixes == prefixes[0]).all(axis=0).cumprod().sum())


def _choose_batch_length(queries: Sequence[Tokens]) -> int:
    """Return the candidate length that needs the least padding."""
    lengths = list(map(len, queries))
    min_length = round_up(max(*lengths, min(sum(lengths), MIN_BATCH_LENGTH)), BATCH_MULTIPLE)
    candidates = [min_length + index * BATCH_MULTIPLE for index in range(BATCH_LENGTH_CHOICES)]
    return min(
        candidates, key=lambda length: length * len(list(_split_into_batches(queries, length)))
    )


def _split_into_batches(queries: Sequence[Tokens], max_length: int) -> Iterator[list[Tokens]]:
    batch = []
    length = 0
    for query in queries:
        if length + len(query) > max_length:
            yield batch
            batch = []
            length = 0
        batch.append(query)
        length += len(query)
    yield batch


@jit_highest_precision
def _prefill(
    config: LlamaConfig, params: Params, tokens: Int[Array, " tokens"], layout: Layout
) -> Prefix:
    _, kv_cache = merge_params(config, INFERENCE_CONFIG, params)(tokens, layout)
    return Prefix(kv_cache, jnp.equal(layout.segments, SHARED_SEGMENT))


@jit_highest_precision
def _compute_outputs(
    config: LlamaConfig,
    params: Params,
    prefix: Prefix,
    tokens: Int[Array, " tokens"],
    layout: Layout,
    answer_tokens: Int[Array, " classes"],
) -> tuple[Float[Array, "tokens embed_dim"], Float[Array, "tokens classes"]]:
    # Without `scan_layers`, which would copy the parameters for every batch.
    llama = merge_params(config, ComputeConfig(), params)
    states, _ = llama(tokens, layout, prefix)
    return states, llama.logits(states, answer_tokens)
