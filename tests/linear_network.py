"""A stub of the network, for tests of the code around it. It needs no compilation."""

import numpy as np
from scipy.special import softmax

from jaxft.data.histogram import HistogramDistribution

LOGIT_SCALE = 5
# The standard deviation of a regression's predictive distribution, in standardized units.
PREDICTIVE_STD = 0.5


def predict_linear(predictor, x):
    """Replace `Predictor.predict_probabilities` by least squares on the context."""
    context = predictor.context
    transform = predictor.members[0].view.fit(context, predictor.base.backbone.scaling).transform

    def make_design_matrix(features):
        finite_features = np.nan_to_num(transform(features), posinf=0, neginf=0)
        return np.column_stack([finite_features, np.ones(len(features))])

    def predict(targets):
        coefficients = np.linalg.lstsq(make_design_matrix(context.x), targets)[0]
        return make_design_matrix(x) @ coefficients

    if not context.is_regression:
        one_hot = context.y[:, None] == np.unique(context.y)
        return softmax(LOGIT_SCALE * predict(one_hot.astype(float)), axis=1)
    y = predictor.context_targets
    bin_edges = np.asarray(predictor.base.borders, float)
    means = predict(HistogramDistribution.from_targets(y, bin_edges).standardize(y))
    bin_centers = (bin_edges[1:] + bin_edges[:-1]) / 2
    log_densities = -np.square((bin_centers - means[:, None]) / PREDICTIVE_STD) / 2
    return softmax(log_densities + np.log(np.diff(bin_edges)), axis=1)
