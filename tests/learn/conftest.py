import numpy as np
import pytest


@pytest.fixture(scope="session")
def families():
    """families(...) -> synthetic (train, labels, test, labels); class c belongs to family c % count."""

    def make(count=4, size=6, samples=12, width=24, spread=0.6, seed=0):
        rng = np.random.default_rng(seed)
        classes = count * size
        means = 1.5 * rng.normal(size=(count, width))[np.arange(classes) % count]
        means += spread * rng.normal(size=(classes, width))
        labels = rng.permutation(np.repeat(np.arange(classes), samples))
        train, test = (means[labels] + rng.normal(size=(len(labels), width)) for _ in range(2))
        return train.astype(np.float32), labels, test.astype(np.float32), labels

    return make
