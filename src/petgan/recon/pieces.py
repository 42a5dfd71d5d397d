"""Cutting a long axis into overlapping pieces, to bound the memory."""

from __future__ import annotations

import math
from itertools import pairwise


def overlapping(length: int, most: int, overlap: int) -> list[tuple[slice, slice]]:
    """What each piece covers, and which part of itself it keeps. A piece is at least four overlaps long."""
    most = max(most, 4 * overlap, 4)
    count = 1 if length <= most else math.ceil((length - 2 * overlap) / (most - 2 * overlap))
    cuts = [0, *(overlap + round(k * (length - 2 * overlap) / count) for k in range(1, count)), length]
    pieces = []
    for first, stop in pairwise(cuts):
        start = max(first - overlap, 0)
        pieces.append((slice(start, min(stop + overlap, length)), slice(first - start, stop - start)))
    return pieces
