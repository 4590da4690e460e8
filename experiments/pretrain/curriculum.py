"""The batches of the training, whose tables grow as it goes. Each shape compiles once."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from experiments.pretrain.mechanisms import sample_key
from experiments.pretrain.network import BIN_EDGES, JointConfig, JointEpisode
from experiments.pretrain.prior import Prior
from jaxft.data.episodes import Episodes, EpisodeShape
from jaxft.data.preprocessing import View
from jaxft.data.table import pad_to_shape

STEPS_PER_CALL = 8
REGRESSION_FRACTION = 0.28
# View 0 changes nothing, 100 clips outliers, 101 takes quantiles, and the others derive columns.
VIEW_PROBABILITIES = {0: 0.15, 100: 0.3, 101: 0.3} | dict.fromkeys(range(300, 304), 0.0625)
MIN_ROWS = 12


class BatchShape(NamedTuple):
    context_rows: int
    query_rows: int
    min_features: int
    max_features: int
    batch_size: int


# Each shape's relative frequency at the start and at the end. The ranges of features are narrow,
# as padding costs as much as data.
SHAPES = {
    BatchShape(64, 32, 1, 10, 8): (0.8, 0.5),
    BatchShape(160, 96, 3, 4, 8): (2, 0.4),
    BatchShape(160, 96, 5, 8, 6): (4, 1),
    BatchShape(160, 96, 9, 12, 4): (3, 1.4),
    BatchShape(192, 96, 13, 20, 4): (0.8, 1),
    BatchShape(448, 192, 5, 8, 2): (1, 1.5),
    BatchShape(448, 192, 9, 14, 2): (0.3, 1.5),
    BatchShape(832, 256, 3, 6, 2): (0.1, 1),
    BatchShape(640, 192, 15, 24, 2): (0.03, 0.8),
    BatchShape(320, 96, 25, 62, 2): (0.05, 0.35),
    BatchShape(1536, 384, 5, 10, 2): (0, 0.1),
}


@dataclass(frozen=True)
class Curriculum:
    """The batches of call i depend on nothing but the seed and i."""

    config: JointConfig
    call_count: int
    seed: int
    batch_factor: int = 1

    def __call__(self, call: int) -> tuple[BatchShape, JointEpisode]:
        """The shape, and episodes with the leading axes (steps, batch)."""
        rng = np.random.default_rng([self.seed, call])
        shape = self.sample_shape(call, rng)
        episode_count = STEPS_PER_CALL * self.batch_factor * shape.batch_size
        episodes = [self.sample_episode(shape, rng) for _ in range(episode_count)]
        return shape, jax.tree.map(
            lambda *arrays: np.reshape(arrays, (STEPS_PER_CALL, -1, *arrays[0].shape)), *episodes
        )

    def sample_shape(self, call: int, rng: np.random.Generator) -> BatchShape:
        progress = call / self.call_count
        frequencies = {
            shape: start + progress * (end - start) for shape, (start, end) in SHAPES.items()
        }
        return sample_key(frequencies, rng)

    def sample_episode(self, shape: BatchShape, rng: np.random.Generator) -> JointEpisode:
        is_regression = rng.random() < REGRESSION_FRACTION
        task = "regression" if is_regression else "classification"
        classifier = self.config.classifier
        row_count = shape.context_rows + shape.query_rows
        if shape == min(SHAPES):
            row_count = int(rng.integers(MIN_ROWS, row_count + 1))
        view = View(sample_key(VIEW_PROBABILITIES, rng))
        episodes = Episodes(
            Prior(task, shape.min_features, shape.max_features, view),
            EpisodeShape(
                row_count=row_count,
                feature_count=shape.max_features,
                class_count=0 if is_regression else classifier.max_classes,
                query_fraction=shape.query_rows / (shape.context_rows + shape.query_rows),
            ),
            seed=int(rng.integers(2**63)),
            view=view,
            bin_edges=BIN_EDGES if is_regression else None,
        )
        episode = episodes(0)
        target_shape = shape.query_rows, classifier.max_classes
        episode = episode._replace(
            x_context=pad_to_shape(episode.x_context, shape.context_rows, shape.max_features),
            y_context=pad_to_shape(episode.y_context.astype(np.float32), shape.context_rows),
            x_query=pad_to_shape(episode.x_query, shape.query_rows, shape.max_features),
            y_query=pad_to_shape(episode.y_query, *target_shape),
            query_outputs=pad_to_shape(episode.query_outputs, *target_shape),
        )
        vectors_shape = classifier.count_groups(shape.max_features), classifier.embed_dim // 4
        vectors = rng.standard_normal(vectors_shape, np.float32)
        return JointEpisode(episode, np.array(is_regression), vectors)
