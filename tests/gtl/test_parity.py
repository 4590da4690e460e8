"""Logits, probabilities and the loss, against `transformers`."""

import jax
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import LlamaForCausalLM

from jaxft import InputError
from jaxft.data.parsing import ParseOptions
from jaxft.gtl import GTLClassifier
from jaxft.gtl.language_model import load_language_model
from jaxft.gtl.losses import compute_pack_loss
from jaxft.gtl.metadata import TableMetadata
from jaxft.gtl.packing import Packs, make_segment_layout
from jaxft.gtl.serialization import TokenizedTable
from jaxft.models.base import INFERENCE_CONFIG, ComputeConfig, jit_highest_precision, merge_params
from tests.language_models import make_fruit_table, write_language_model

X, Y = make_fruit_table()
X_TEST, Y_TEST = make_fruit_table(60, seed=1)


@pytest.fixture(scope="module")
def smollm2():
    try:
        load_language_model(GTLClassifier.model)
    except InputError as error:
        pytest.skip(f"{GTLClassifier.model} is unavailable: {error}")
    return GTLClassifier.model


def load_reference(model):
    return LlamaForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def compute_reference_logits(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor(tokens)[None].long()).logits[0].numpy()


@jit_highest_precision
def compute_logits(config, params, tokens):
    llama = merge_params(config, INFERENCE_CONFIG, params)
    states, _ = llama(tokens, make_segment_layout(len(tokens), [], len(tokens)))
    return llama.logits(states)


def compute_max_abs_error(name):
    model = load_language_model(name)
    tokens = model.tokenizer.encode_prefix("\nFeatures: The weight is 1.5 kg. Answer: 0" * 40)[:300]
    expected = compute_reference_logits(load_reference(name), tokens)
    return np.abs(compute_logits(model.backbone, model.params, tokens) - expected).max()


@pytest.mark.parametrize("like_llama_2", [False, True])
def test_logits_match_transformers(like_llama_2, tmp_path):
    write_language_model(tmp_path, like_llama_2=like_llama_2)
    is_sharded = len(list(tmp_path.glob("*.safetensors"))) > 1
    assert is_sharded == like_llama_2
    assert compute_max_abs_error(tmp_path) < 1e-4


def test_saved_run_loads_in_transformers(tiny_llama, tmp_path):
    classifier = GTLClassifier(tiny_llama, steps=3, learning_rate=3e-3, fallback=False)
    classifier.fit(X, Y).save(tmp_path / "run")
    assert compute_max_abs_error(tmp_path / "run" / "model") < 1e-4


@pytest.mark.slow
def test_smollm2_logits_match_transformers(smollm2):
    assert compute_max_abs_error(smollm2) < 1e-3


@pytest.mark.slow
def test_smollm2_learns_rule_from_24_rows(smollm2):
    classifier = GTLClassifier(smollm2, steps=30).fit(X, Y)
    assert roc_auc_score(Y_TEST, classifier.predict_proba(X_TEST)[:, 1]) >= 0.95


@pytest.mark.parametrize("demonstration_count", [0, 8])
def test_predict_proba_matches_transformers_on_separate_prompts(demonstration_count, tiny_llama):
    classifier = GTLClassifier(tiny_llama, demonstrations=demonstration_count).fit(X, Y)
    reference = load_reference(tiny_llama)
    tokenizer = classifier.model_.tokenizer
    prompts = classifier.prompts(X_TEST)
    logits = [compute_reference_logits(reference, tokenizer.encode_prefix(p))[-1] for p in prompts]
    expected = torch.tensor(np.array(logits)[:, tokenizer.get_answer_tokens(2)]).softmax(dim=1)

    np.testing.assert_allclose(classifier.predict_proba(X_TEST), expected, atol=1e-5)
    np.testing.assert_allclose(classifier.predict_proba(X_TEST[:1]), expected[:1], atol=1e-5)
    assert prompts[0].count("Answer: 0") == demonstration_count // 2
    assert prompts[0].count("Answer: 1") == demonstration_count // 2


@pytest.mark.parametrize("scan_layers", [False, True])
def test_pack_loss_matches_transformers_on_separate_prompts(scan_layers, tiny_llama):
    model = load_language_model(tiny_llama)
    reference = load_reference(tiny_llama)
    metadata = TableMetadata.read(GTLClassifier(tiny_llama).fit(X, Y).meta_)
    answers = (Y == "yes").to_numpy(int)
    table = TokenizedTable.from_frame(metadata, X, answers, ParseOptions(), model.tokenizer)
    pack = Packs.from_tables([table], [2], seed=0, max_tokens=2048)(0)
    number_head = np.random.default_rng(0).normal(size=(32, 1)).astype("f4")
    segments = pack.layout.segments
    weights = np.bincount(pack.target_indices, pack.target_weights, len(segments))
    token_loss = 0.0
    number_errors = []
    for segment in range(1, segments.max() + 1):
        indices = np.flatnonzero(np.isin(segments, (0, segment)))
        tokens = pack.tokens[indices]
        with torch.no_grad():
            states = reference.model(torch.tensor(tokens)[None].long()).last_hidden_state[0]
            log_probabilities = reference.lm_head(states).log_softmax(dim=1).numpy()
        token_loss -= weights[indices[1:]] @ log_probabilities[range(len(tokens) - 1), tokens[1:]]
        number_errors.extend((states.numpy() @ number_head)[:, 0] - pack.numbers[indices])

    loss = jax.jit(compute_pack_loss, static_argnums=(0, 1))(
        model.backbone,
        ComputeConfig(scan_layers=scan_layers),
        model.params | {"number_head.kernel": number_head},
        pack,
    )

    assert segments.max() > 1
    assert loss == pytest.approx(token_loss + np.nanmean(np.square(number_errors)), rel=1e-5)


def test_answer_loss_is_the_log_loss_of_predict_proba(tiny_llama):
    classifier = GTLClassifier(tiny_llama, demonstrations=0).fit(X, Y)
    model = classifier.model_
    answers = (Y == "yes").to_numpy(int)
    table = TokenizedTable.from_frame(
        classifier.task_.metadata, X, answers, ParseOptions(), model.tokenizer
    )
    packs = Packs.from_tables([table], [0], seed=0, max_tokens=2048)
    pack = packs.make_pack(table.instruction, [], table.training_rows)
    row_count = pack.layout.segments.max()
    digits = tuple(model.tokenizer.get_answer_tokens(2).tolist())

    loss = jax.jit(compute_pack_loss, static_argnums=(0, 1, 4))(
        model.backbone, ComputeConfig(), model.params, pack, digits
    )

    probabilities = classifier.predict_proba(X)[range(row_count), answers[:row_count]]
    assert row_count > 1
    assert loss == pytest.approx(-np.log(probabilities).mean(), rel=1e-5)


def test_load_language_model_rejects_unsupported_decoder(tmp_path):
    write_language_model(tmp_path, attention_bias=True)
    with pytest.raises(InputError, match="attention_bias=True"):
        load_language_model(tmp_path)
