"""The tree, its files and its checks."""

from hrnfast.taxonomy.tree import Taxonomy

__all__ = ["Taxonomy"]
