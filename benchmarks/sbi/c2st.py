"""The benchmark's classifier two-sample test: 0.5 is perfect and 1 is worst."""

from itertools import islice

import numpy as np
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier


def c2st(reference, samples, folds=1):
    """The held-out accuracy of telling `samples` from `reference`, on the first of five folds."""
    reference, samples = np.asarray(reference, np.float32), np.asarray(samples, np.float32)
    points = (np.vstack([reference, samples]) - reference.mean(0)) / reference.std(0, ddof=1)
    labels = np.repeat([0, 1], [len(reference), len(samples)])
    width = 10 * points.shape[1]
    scores = []
    for train, test in islice(KFold(5, shuffle=True, random_state=1).split(points), folds):
        classifier = MLPClassifier((width, width), max_iter=10_000, random_state=1)
        scores.append(
            classifier.fit(points[train], labels[train]).score(points[test], labels[test])
        )
    return round(float(np.mean(scores)), 4)


def add_observations_option(parser, default=5):
    parser.add_argument(
        "--observations", type=int, choices=range(1, 6), default=default, help="how many to score"
    )
