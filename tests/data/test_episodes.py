from itertools import islice

import numpy as np
import pytest

from jaxft.data.episodes import iterate_dataset
from jaxft.data.splits import make_holdout_split
from jaxft.data.table import Table
from tests.tables import make_episodes, make_numeric_table


def test_episode_has_disjoint_context_and_queries_with_aligned_labels():
    ids = np.arange(120)
    table = Table(np.c_[ids, ids % 3].astype(float), ids % 3, np.zeros(2, bool))
    episode = make_episodes(table)(0)

    assert (len(episode.x_context), len(episode.x_query)) == (96, 24)
    assert len(np.unique(np.vstack([episode.x_context, episode.x_query])[:, 0])) == 120
    np.testing.assert_array_equal(episode.x_context[:, 1] * 2, episode.y_context)
    np.testing.assert_array_equal(episode.x_query[:, 1] * 2, episode.y_query.argmax(axis=1))


@pytest.mark.parametrize("class_sizes", [(60, 38, 2), (60, 39, 1)])
def test_context_and_training_split_contain_rare_class(class_sizes):
    table = Table(make_numeric_table(100).x, np.repeat([0, 1, 2], class_sizes), np.zeros(5, bool))
    for episode in map(make_episodes(table, row_count=20), range(50)):
        assert set(episode.y_context) == {0, 1, 2}
    train_indices, test_indices = make_holdout_split(table, 0.6, np.random.default_rng(0))
    assert set(table.y[train_indices]) == {0, 1, 2}
    assert sorted([*train_indices, *test_indices]) == list(range(100))


def test_episode_pads_small_sample_to_fixed_shape():
    table = make_numeric_table(30, feature_count=3)
    episode = make_episodes(table, row_count=50, feature_count=6)(0)
    assert (episode.x_context.shape, episode.y_query.shape) == ((64, 6), (16, 10))
    assert (episode.context_rows, episode.features) == (24, 3)
    np.testing.assert_array_equal(episode.y_query.sum(axis=1), [1] * 6 + [0] * 10)


def test_episode_scales_integer_features():
    table = Table(np.arange(40)[:, None], np.arange(40) % 2, np.zeros(1, bool))
    assert make_episodes(table)(0).x_context.max() == 1


@pytest.mark.parametrize("worker_count", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_iterate_dataset_yields_batches_of_consecutive_episodes_from_start(worker_count):
    episodes = make_episodes(make_numeric_table(200), row_count=40)
    dataset = episodes.to_dataset(batch_size=3)
    batches = list(islice(iterate_dataset(dataset, 2, worker_count), 5))

    np.testing.assert_equal(batches, [dataset[index] for index in range(2, 7)])
    np.testing.assert_array_equal(batches[2].x_query[1], episodes(13).x_query)
    assert not np.array_equal(episodes(0).x_query, episodes(1).x_query)
