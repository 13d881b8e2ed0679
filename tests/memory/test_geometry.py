"""How many slabs tables of any sizes take."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierstore._base.shapes import table_shape
from tierstore._memory.geometry import Geometry


@given(
    tables=st.lists(st.tuples(st.integers(0, 10**8), st.sampled_from([8, 64, 100])), min_size=1),
    share=st.floats(0, 1),
)
def test_groups_never_mix_page_sizes_nor_outgrow_their_arena(tables, share):
    shapes = [table_shape(rows, dim, "fp32") for rows, dim in tables]
    geometry = Geometry(shapes)
    held = (np.array([shape.pages for shape in shapes]) * share).astype(np.int64)
    capacity_bytes = int(held @ [shape.page_bytes for shape in shapes])
    groups = geometry.groups(capacity_bytes)
    count = groups.max() + 1
    assert len({(g, shape.page_bytes) for g, shape in zip(groups, shapes, strict=True)}) == count
    assert geometry.slabs_for(held, count) <= geometry.arena_slabs(capacity_bytes)
    extra_bytes = (count - len(geometry.class_bytes)) * geometry.slab_bytes
    assert extra_bytes <= min(capacity_bytes / 25, 2**24 + capacity_bytes / 1000)


@pytest.mark.parametrize(("rows", "dims"), [(2000, 260), (200_000, 260), (2000, 400), (50, 30)])
def test_slabs_for_many_page_sizes_stay_within_the_bound(rows, dims):
    shapes = [table_shape(rows, dim, "fp32") for dim in range(3, 3 + dims)]
    geometry, pages = Geometry(shapes, tiers=2), np.array([shape.pages for shape in shapes])
    page_bytes = sum(shape.pages * shape.page_bytes for shape in shapes)
    slabs = sum(
        geometry.slabs_for(held, geometry.groups(page_bytes).max() + 1)
        for held in (pages // 20, pages - pages // 20)
    )
    assert slabs * geometry.slab_bytes <= 1.02 * page_bytes + 100e6
