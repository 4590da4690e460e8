"""The answer head, against scikit-learn and `transformers`."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from jaxft.data.splits import Split
from jaxft.gtl import GTLClassifier, answer_head
from jaxft.gtl.answer_head import HeadTrainer
from jaxft.gtl.scoring import compute_value_states
from tests.gtl.test_parity import load_reference
from tests.language_models import make_fruit_table

X, Y = make_fruit_table()
SPLIT = Split(np.arange(30), np.arange(30, 40))


def train_heads(states, answers, class_count=3):
    trainer = HeadTrainer(states.astype("f4"), answers, class_count, [SPLIT])
    state = trainer.init_state()
    for _ in range(60):
        state, _ = trainer.run_step(state, None)
    return trainer, state


def test_heads_converge_to_logistic_regression(monkeypatch):
    monkeypatch.setattr(answer_head, "STD_FLOOR", 0)
    rng = np.random.default_rng(0)
    states = rng.normal(3, rng.uniform(0.1, 9, 16), (40, 16))
    answers = np.arange(40) % 3
    inputs = (states - states.mean(axis=0)) / states.std(axis=0) / 16**0.5

    def predict_expected(indices):
        model = LogisticRegression(alpha=answer_head.PENALTY, tol=1e-8, max_iter=1000)
        return model.fit(inputs[indices], answers[indices]).predict_proba(inputs)

    trainer, state = train_heads(states, answers)

    actual = softmax(trainer.get_head(state).compute_logits(states), axis=1)
    np.testing.assert_allclose(actual, predict_expected(np.arange(40)), atol=1e-4)
    expected = predict_expected(SPLIT.train_indices)[SPLIT.test_indices]
    np.testing.assert_allclose(trainer.predict_out_of_fold(state), expected, atol=1e-4)


def test_head_on_equal_rows_predicts_class_frequencies():
    states = np.tile([0.0, 1.5, -7.0], (40, 1))
    trainer, state = train_heads(states, (np.arange(40) < 10).astype(int), 2)
    probabilities = softmax(trainer.get_head(state).compute_logits(states[0]))
    np.testing.assert_allclose(probabilities, [0.75, 0.25], atol=1e-4)


@pytest.mark.parametrize("row_count", [1, 5])
def test_value_states_match_transformers(row_count, tiny_llama):
    classifier = GTLClassifier(tiny_llama, demonstrations=2).fit(X, Y)
    tokenizer = classifier.model_.tokenizer
    x = X[:row_count]
    reference = load_reference(tiny_llama)
    rows = tokenizer.locate_values(classifier.task_.serialize_queries(x))
    expected = []
    for prompt, (_, masks) in zip(classifier.prompts(x), rows, strict=True):
        tokens = torch.tensor(tokenizer.encode_prefix(prompt + "0"))[None].long()
        with torch.no_grad():
            states = reference.model(tokens).last_hidden_state[0, -masks.shape[1] :].numpy()
        expected.append(np.concatenate([states[mask].mean(axis=0) for mask in masks]))

    actual = compute_value_states(classifier.model_, classifier.task_, x)

    np.testing.assert_allclose(actual, expected, atol=1e-4)
