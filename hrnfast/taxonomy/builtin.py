"""The label trees that the B-CNN and ML-CapsNet papers put over four standard data sets.

Classes stand in each data set's own order, so its class index is a node id. The groupings are those of Zhu
and Bain (2017) and Noor et al. (2022); the names of the MNIST groups and of CIFAR-100's top level are ours.
"""

from hrnfast.taxonomy.tree import Taxonomy

# For each level from the top: the names, and the position of each one's parent in the level above.
_Level = tuple[str, list[int]]

# fmt: off
_TREES: dict[str, dict[str, _Level]] = {
    "mnist": {
        "group": ("0-or-6 2-or-8 1-or-7 4-or-9 3-or-5", []),
        "digit": ("0 1 2 3 4 5 6 7 8 9", [0, 2, 1, 4, 3, 4, 0, 2, 1, 3]),
    },
    "fashion-mnist": {
        "coarse": ("clothing goods", []),
        "medium": ("tops bottoms dresses outerwear accessories footwear", [0, 0, 0, 0, 1, 1]),
        "fine": ("t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle_boot",
                 [0, 1, 0, 2, 3, 5, 0, 5, 4, 5]),
    },
    "cifar10": {
        "coarse": ("transport animal", []),
        "medium": ("sky water road birds reptile pet medium-sized_animal", [0, 0, 0, 1, 1, 1, 1]),
        "fine": ("airplane automobile bird cat deer dog frog horse ship truck",
                 [0, 2, 3, 5, 6, 5, 4, 6, 1, 2]),
    },
    "cifar100": {
        "coarse": ("aquatic_animals plants household invertebrates land_animals outdoors humans vehicles",
                   []),
        "medium": (
            """aquatic_mammals fish flowers food_containers fruit_and_vegetables household_electrical_devices
            household_furniture insects large_carnivores large_man-made_outdoor_things
            large_natural_outdoor_scenes large_omnivores_and_herbivores medium_mammals
            non-insect_invertebrates people reptiles small_mammals trees vehicles_1 vehicles_2""",
            [0, 0, 1, 2, 1, 2, 2, 3, 4, 5, 5, 4, 4, 3, 6, 4, 4, 1, 7, 7],
        ),
        "fine": (
            """apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle
            bowl boy bridge bus butterfly camel can castle caterpillar cattle
            chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
            dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard
            lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
            mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree
            plain plate poppy porcupine possum rabbit raccoon ray road rocket
            rose sea seal shark shrew skunk skyscraper snail snake spider
            squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
            train trout tulip turtle wardrobe whale willow_tree wolf woman worm""",
            [4, 1, 14, 8, 0, 6, 7, 7, 18, 3,
             3, 14, 9, 18, 7, 11, 3, 9, 7, 11,
             6, 11, 5, 10, 7, 6, 13, 15, 3, 15,
             0, 11, 1, 10, 12, 14, 16, 9, 11, 5,
             5, 19, 8, 8, 15, 13, 14, 17, 18, 10,
             16, 4, 17, 4, 2, 0, 17, 4, 18, 17,
             10, 3, 2, 12, 12, 16, 12, 1, 9, 19,
             2, 10, 0, 1, 16, 12, 9, 13, 15, 13,
             16, 19, 2, 4, 6, 19, 5, 5, 8, 19,
             18, 1, 2, 15, 6, 0, 17, 8, 14, 13],
        ),
    },
}
# fmt: on

BUILTIN = tuple(_TREES)


def builtin(name: str) -> Taxonomy:
    """The tree of "mnist", "fashion-mnist", "cifar10" or "cifar100"."""
    if name not in _TREES:
        raise ValueError(f"no built-in taxonomy is called {name!r}; there are {', '.join(BUILTIN)}")
    (top, _), *lower = _TREES[name].values()
    paths: list[tuple[str, ...]] = [(node,) for node in top.split()]
    for nodes, parents in lower:
        paths = [(*paths[parent], node) for node, parent in zip(nodes.split(), parents, strict=True)]
    return Taxonomy.from_paths(paths, ranks=tuple(_TREES[name]))
