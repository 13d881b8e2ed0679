"""Sums of rows that are read together, kept as extra rows at the end of their table.

Bags are rewritten to name those rows before they are split. Everything after that, from
partitioning to merging, treats a cached sum like any other row.

A group of ``k`` rows keeps the sum of every subset, ``2**k - k - 1`` beyond the rows themselves,
and a bag then reads the group once however many members it holds. Joining two groups saves a read
in each bag that touches both. The joins that save the most for each new sum are made first.
"""

import dataclasses
import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tierstore._base.jit import jit
from tierstore._partitions.partition import Ints
from tierstore._partitions.splitting import Floats, MergedBags

MAX_GROUP_ROWS = 6

# Rows that met in just one bag are no more likely than any others to meet again.
_LEAST_SHARED_BAGS = 2
# Learning compares the rows of a bag in pairs; this many pairs take a few seconds.
_MAX_PAIRS = 300_000_000

# The subsets of two members or more, as bit masks. A smaller group uses a prefix of them.
_SUBSETS = np.array([mask for mask in range(1 << MAX_GROUP_ROWS) if mask & (mask - 1)])
_SUBSET_RANK = np.searchsorted(_SUBSETS, np.arange(1 << MAX_GROUP_ROWS))


def learn_groups(rows: Ints, lengths: Ints, max_sums: int) -> Ints:
    """Return disjoint groups with at most `max_sums` sums, from bags of distinct `rows`.

    The result is ``[groups, MAX_GROUP_ROWS]``, filled up with -1. Of many bags, the latest count.
    """
    usable = (lengths > 1) & (lengths.astype(np.float64) ** 2 <= _MAX_PAIRS / 10)
    usable &= np.cumsum((lengths * usable)[::-1] ** 2)[::-1] <= _MAX_PAIRS
    rows = rows[np.repeat(usable, lengths)]
    bags = np.repeat(np.arange(usable.sum()), lengths[usable])
    distinct, items, counts = np.unique(rows, return_inverse=True, return_counts=True)
    frequent = counts[items] >= _LEAST_SHARED_BAGS
    items, bags = items[frequent], bags[frequent]
    if len(items) == 0:
        return np.empty((0, MAX_GROUP_ROWS), np.int64)
    members = _join(
        items,
        _offsets(np.bincount(bags)),
        bags[np.argsort(items, kind="stable")],
        _offsets(np.bincount(items, minlength=len(distinct))),
        max_sums,
    )
    members = members[members[:, 1] >= 0]
    return np.where(members >= 0, distinct[members], -1)


def _offsets(lengths: ArrayLike) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths)])


@jit
def _join(
    bag_items: Ints, bag_offsets: Ints, item_bags: Ints, item_offsets: Ints, max_sums: int
) -> Ints:
    """Return the members of each group. A group is named after its first item.

    A join triples the cost of further joins and at most adds up their savings, so no score ever
    rises. The heap's stale scores are thus upper bounds, and only its top needs working out anew.
    """
    items = len(item_offsets) - 1
    group_of, size = np.arange(items), np.ones(items, np.int64)
    members = np.full((items, MAX_GROUP_ROWS), -1)
    for item in range(items):  # assigning a whole array takes seconds to compile
        members[item, 0] = item
    shared, met = np.zeros(items, np.int64), np.empty(items, np.int64)
    # Stamps, so that a bag is visited once for a group and counts once for each partner.
    bag_stamp, partner_stamp = np.zeros(len(bag_offsets), np.int64), np.zeros(items, np.int64)
    search = visit = 0
    heap = [(float(item_offsets[i] - item_offsets[i + 1]), i) for i in range(items)]
    heapq.heapify(heap)

    while heap and max_sums > 0:
        group = heapq.heappop(heap)[1]
        if size[group] == 0:
            continue
        search, partners = search + 1, 0
        for item in members[group, : size[group]]:
            for bag in item_bags[item_offsets[item] : item_offsets[item + 1]]:
                if bag_stamp[bag] == search:
                    continue
                bag_stamp[bag], visit = search, visit + 1
                for position in range(bag_offsets[bag], bag_offsets[bag + 1]):
                    other = group_of[bag_items[position]]
                    if other != group and partner_stamp[other] != visit:
                        partner_stamp[other] = visit
                        if shared[other] == 0:
                            met[partners], partners = other, partners + 1
                        shared[other] += 1

        best, best_score, best_cost = -1, 0.0, 0
        for other in met[:partners]:
            cost = ((1 << size[group]) - 1) * ((1 << size[other]) - 1)
            fits = cost <= max_sums and size[group] + size[other] <= MAX_GROUP_ROWS
            if fits and shared[other] >= _LEAST_SHARED_BAGS and shared[other] / cost > best_score:
                best, best_score, best_cost = other, shared[other] / cost, cost
            shared[other] = 0
        if best < 0:
            continue
        if not heap or best_score >= -heap[0][0]:
            for item in members[best, : size[best]]:
                members[group, size[group]], group_of[item] = item, group
                size[group] += 1
            members[best], size[best] = -1, 0
            max_sums -= best_cost
        heapq.heappush(heap, (-best_score, group))
    return members


class CachedSums:
    """The cached sums of one table of `rows` rows, for the `groups` of `learn_groups`."""

    def __init__(self, rows: int, groups: Ints) -> None:
        self._groups = groups
        sizes = (groups >= 0).sum(axis=1)
        self._sums = (1 << sizes) - sizes - 1
        self._first_row = rows + np.cumsum(self._sums) - self._sums
        group, place = np.nonzero(groups >= 0)
        order = np.argsort(groups[group, place])
        self._members = groups[group, place][order], group[order], 1 << place[order]
        self.count = int(self._sums.sum())

    def extend(self, weights: Floats) -> Floats:
        """Return the table's rows, followed by the cached sums."""
        if self.count == 0:
            return weights
        group = np.repeat(np.arange(len(self._groups)), self._sums)
        masks = _SUBSETS[len(weights) + np.arange(self.count) - self._first_row[group]]
        sums = np.zeros((self.count, weights.shape[1]), np.float32)
        for place in range(MAX_GROUP_ROWS):
            chosen = (masks >> place) & 1 == 1
            sums[chosen] += weights[self._groups[group[chosen], place]]
        return np.concatenate([weights, sums])

    def substitute(self, rows: Ints, weights: Floats, offsets: Ints) -> None:
        """In each bag, put a cached sum in place of its first member and -1 for the others."""
        if self.count:
            _substitute(rows, weights, offsets, *self._members, self._first_row, _SUBSET_RANK)


def learn_cached_sums(
    rows: Sequence[int], max_sums: Sequence[int], batches: Sequence[MergedBags]
) -> list[CachedSums]:
    """Return the cached sums of each table, learnt from `batches`."""
    entries: list[list[Ints]] = [[np.empty(0, np.int64)] for _ in rows]
    lengths: list[list[Ints]] = [[np.empty(0, np.int64)] for _ in rows]
    for bags in batches:
        plain = bags.weights == 1
        plain_before = _offsets(plain)
        for index, feature in enumerate(bags.features):
            offsets = bags.feature_offsets(index)
            span = slice(offsets[0], offsets[-1])
            entries[feature.table].append(bags.rows[span][plain[span]])
            lengths[feature.table].append(np.diff(plain_before[offsets]))
    return [
        CachedSums(count, learn_groups(np.concatenate(ids), np.concatenate(sizes), limit))
        for count, ids, sizes, limit in zip(rows, entries, lengths, max_sums, strict=True)
    ]


def use_cached_sums(caches: Sequence[CachedSums], bags: MergedBags) -> MergedBags:
    """Return bags that pool to the same result with fewer reads."""
    rows = bags.rows.copy()
    for index, feature in enumerate(bags.features):
        caches[feature.table].substitute(rows, bags.weights, bags.feature_offsets(index))
    kept = rows >= 0
    offsets = _offsets(kept)[bags.offsets]
    return dataclasses.replace(bags, rows=rows[kept], weights=bags.weights[kept], offsets=offsets)


@jit
def _substitute(
    rows: Ints,
    weights: Floats,
    offsets: Ints,
    members: Ints,
    member_group: Ints,
    member_bit: Ints,
    first_row: Ints,
    subset_rank: Ints,
) -> None:
    leader, subset = np.full(len(first_row), -1), np.zeros(len(first_row), np.int64)
    for bag in range(len(offsets) - 1):
        for entry in range(offsets[bag], offsets[bag + 1]):
            member = np.searchsorted(members, rows[entry])
            # A sum holds each member once, so a weighted or repeated row is read by itself.
            if member == len(members) or members[member] != rows[entry] or weights[entry] != 1:
                continue
            group = member_group[member]
            if leader[group] < offsets[bag]:
                leader[group], subset[group] = entry, member_bit[member]
            else:
                subset[group] |= member_bit[member]
                rows[leader[group]] = first_row[group] + subset_rank[subset[group]]
                rows[entry] = -1
