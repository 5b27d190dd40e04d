"""Connected components in partitions, on graphs that generated texts seldom make."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardwright.engine.build import open_build
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import Joined, Partition, rows_of
from shardwright.engine.plan.dedup.clusters import firsts_of_clusters
from support.building import quick_recipe

NODES = np.arange(-100, 3900)
PATHS = {
    "shuffled": np.random.default_rng(0).permutation(NODES),
    "ascending": NODES,
    "two lines that meet at their ends": np.concatenate([NODES[::2], NODES[::-2]]),
}


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_each_node_of_long_paths_is_linked_to_the_first_of_its_own(tmp_path, path):
    paths = np.split(path, [3, 500])
    pairs = np.concatenate([np.column_stack([each[1:], each[:-1]]) for each in paths])
    links = rows_of(address=pairs.max(axis=1), kept=pairs.min(axis=1))
    sources = [Partition(links.dtype, each) for each in np.array_split(links, 9)]
    with ThreadPoolExecutor(1) as threads, open_build(quick_recipe(tmp_path, threads, run={"memory": 1000})) as build:
        space = Workspace(build, "clusters")
        assert space.partition_rows < len(links) / 7
        found = Joined(firsts_of_clusters(space, sources, (-100, 3900))).load(build.cache)
    assert sorted(found.tolist()) == sorted((n, each[0]) for each in map(sorted, paths) for n in each[1:])
