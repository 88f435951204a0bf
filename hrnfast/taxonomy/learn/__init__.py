"""Taxonomies learned from data, and classifiers that descend them."""

from hrnfast._extras import require

require("sklearn", "cli")

from hrnfast.taxonomy.learn.clustering import learn_taxonomy  # noqa: E402
from hrnfast.taxonomy.learn.estimators import (  # noqa: E402
    RelaxedClassifier,
    TreeClassifier,
    leave_one_out_confusion,
)

__all__ = ["RelaxedClassifier", "TreeClassifier", "learn_taxonomy", "leave_one_out_confusion"]
