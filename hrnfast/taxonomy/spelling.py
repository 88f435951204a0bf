"""Names that are probably one name, spelt in two ways."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hrnfast.taxonomy.forest import Ids

_ACCENTS = re.compile(r"[\u0300-\u036f]")
_MARKS = re.compile(r"[\s_.,'-](?<!\d.)[\s_.,'-]*(?!\d)", re.DOTALL)
_LONG_WORD = 5  # shorter words that differ in one letter, as in "Type A" and "Type B", are seldom misspelt
_LONGEST = 200  # characters of a name that are compared
_BLOCK = 2048  # names hashed at a time, so that the arrays stay in the cache
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=_LONGEST + 2, dtype=np.uint64) | np.uint64(1)


def folded(name: str) -> str:
    """Without case, accents, and the spaces and marks between letters. Those beside a digit may matter."""
    bare = name.casefold()
    return _MARKS.sub("", bare if bare.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", bare)))


def one_edit_apart(names: Sequence[str], groups: Ids) -> Iterator[tuple[int, int]]:
    """The positions of names in one group that differ by one edit in a long word.

    Such names agree once each loses at most one letter, so sorting the hashes of those variants finds them.
    """
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=groups.min() - 1))
    cuts = starts[np.unique(starts // _BLOCK, return_index=True)[1][1:]]  # no group is parted
    for block in np.split(order, cuts):
        texts = [names[at].casefold()[:_LONGEST] for at in block.tolist()]
        hashes, owners = _variants(texts)
        hashes += groups[block].astype(np.uint64)[owners] * _WEIGHTS[-2]
        by_hash = np.argsort(hashes)
        hashes, owners = hashes[by_hash], owners[by_hash]
        runs = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
        firsts = np.repeat(np.minimum.reduceat(owners, runs), np.diff(runs, append=len(owners)))
        later = firsts != owners
        for first, second in set(zip(firsts[later].tolist(), owners[later].tolist())):
            if _is_one_edit(texts[first], texts[second]):
                yield int(block[first]), int(block[second])


def _variants(texts: list[str]) -> tuple[NDArray[np.uint64], Ids]:
    """Hashes of each text, whole and without each letter of its long words, and the text of each hash.

    A hash is the sum of the code points, each times the weight of its place.
    """
    lengths = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
    codes = np.frombuffer("\0".join([*texts, ""]).encode("utf-32-le", "surrogatepass"), "<u4")
    ends = lengths.cumsum() - 1  # dropping the NUL there leaves the whole text
    owners = np.repeat(np.arange(len(texts)), lengths)
    starts = ends + 1 - lengths
    places = np.arange(len(codes)) - starts[owners]
    kept, shifted = (np.append(np.uint64(0), (codes * _WEIGHTS[at]).cumsum()) for at in (places, places - 1))
    dropped = np.append(np.flatnonzero(_in_long_word(codes)), ends)
    owners = owners[dropped]
    return kept[dropped] + (shifted[ends + 1] - kept[starts])[owners] - shifted[dropped + 1], owners


def _in_long_word(codes: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Letters that touch a digit are a code, as in "PX100", and no word. The last of `codes` is no letter."""
    used = np.flatnonzero(np.bincount(codes))
    letter, digit = np.zeros((2, used[-1] + 1), bool)
    letter[used], digit[used] = ([test(chr(code)) for code in used] for test in (str.isalpha, str.isdigit))
    edges = np.flatnonzero(np.diff(letter[codes], prepend=False))
    starts, stops = edges[::2], edges[1::2]
    long = (stops - starts >= _LONG_WORD) & ~digit[codes[starts - 1]] & ~digit[codes[stops]]
    flips = np.zeros(len(codes), bool)
    flips[starts[long]] = flips[stops[long]] = True
    return np.logical_xor.accumulate(flips)


def _is_one_edit(first: str, second: str) -> bool:
    """One letter added, dropped or changed, or two neighbours swapped."""
    first, second = sorted((first, second), key=len)
    start = next((at for at, letter in enumerate(first) if letter != second[at]), len(first))
    first, second = first[start:], second[start:]
    return second[1:] in (first, first[1:]) or first == second[1::-1] + second[2:]
