"""The one clustering that tools and requests share."""

from __future__ import annotations

import numpy as np
from sklearn.cluster import AgglomerativeClustering

from peft_tcl.data.discovery.log import Integers
from peft_tcl.data.discovery.words import Floats


def clusters(similarity: Floats, least: float) -> Integers:
    """Each item's cluster by average linkage: two clusters are one while their mean similarity is above `least`."""
    if len(similarity) < 2:
        return np.zeros(len(similarity), np.int64)
    model = AgglomerativeClustering(None, metric="precomputed", linkage="average", distance_threshold=1 - least)
    return model.fit_predict((1 - similarity).clip(min=0))
