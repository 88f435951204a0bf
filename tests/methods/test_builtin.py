from collections import Counter

import pytest

from hrnfast.taxonomy.builtin import builtin

SIZES = {"mnist": [5, 10], "fashion-mnist": [2, 6, 10], "cifar10": [2, 7, 10], "cifar100": [8, 20, 100]}


@pytest.mark.parametrize(("name", "sizes"), SIZES.items())
def test_levels_have_the_published_sizes_and_classes_come_first(name, sizes):
    taxonomy = builtin(name)
    assert taxonomy.depths.bincount().tolist() == sizes
    assert taxonomy.classes.tolist() == list(range(sizes[-1]))
    assert len(set(taxonomy.names)) == sum(sizes)


def test_class_indices_are_the_data_sets_own():
    assert builtin("mnist").path(8) == ("2-or-8", "8")
    assert builtin("fashion-mnist").path(6) == ("clothing", "tops", "shirt")
    assert builtin("cifar10").path(7) == ("animal", "medium-sized_animal", "horse")
    cifar = builtin("cifar100")
    assert cifar.path(95) == ("aquatic_animals", "aquatic_mammals", "whale")
    assert list(cifar.names[:100]) == sorted(cifar.names[:100])
    assert set(Counter(cifar.parents[:100].tolist()).values()) == {5}


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match="fashion-mnist"):
        builtin("fashion")
