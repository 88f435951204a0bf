"""Descending a learned hierarchy of 10,000 synthetic classes, beside the dense product."""

import itertools
from functools import cache

import numpy as np
import pytest

from bench import learned_scale
from bench.learned_cub import dense_products


@cache
def fitted(method):
    if not learned_scale.model_path(method).exists():
        learned_scale.main(method)
    return type(learned_scale.METHODS[method]()).load(learned_scale.model_path(method))


@cache
def held_out():
    return learned_scale.synthetic("related", 1, seed=3)


@pytest.mark.parametrize("batch", [1, 1000])
@pytest.mark.parametrize(("method", "slack"), [("spectral", 1.25), ("greedy", 1.25), ("relaxed", 0)])
def test_predict(race, method, slack, batch):
    model = fitted(method).set_params(slack=slack)
    features, labels = held_out()
    dense = dense_products(model)

    def in_turn(predict):
        # Every call gets other rows, so that no single path stays in the cache.
        batches = itertools.cycle(np.split(features, len(features) // batch))
        return lambda: predict(next(batches))

    race(
        in_turn(model.predict),
        {name: in_turn(product) for name, product in dense.items()},
        rounds=31,
        evaluations=round(model.evaluations(features).mean(), 1),
        accuracy=model.score(features, labels),
        dense_accuracy=(dense["numpy"](features) == labels).mean(),
    )
