from dataclasses import replace

from gemmtune_kernels.measure.shortlist import REACH, shortlist, siblings
from gemmtune_kernels.spec import LaunchSpec
from gemmtune_kernels.tuning import Effort

SMALL = replace(REACH[Effort.DEFAULT], horizon=2, kernels=4, settings=2, siblings=2)


def spec(family="a", tile_n=64, twin=0, **settings):
    return LaunchSpec(family, 1, (("tile_n", tile_n), ("twin", twin)), **settings)


def test_twins_of_one_tile_do_not_crowd_out_other_tiles_or_families():
    twins = {spec(twin=twin): 10 + twin / 100 for twin in range(9)}
    others = {spec(tile_n=128): 15, spec("b"): 99, spec(tile_n=256): 21}
    chosen = shortlist(twins | others, SMALL)
    assert set(chosen) == {spec(), spec(twin=1), spec(tile_n=128), spec("b")}
    assert chosen[0] == spec()


def test_another_split_comes_before_another_depth():
    estimates_us = {spec(stages=4): 10, spec(stages=5): 11, spec(split_k=2, stages=4): 12}
    assert shortlist(estimates_us, SMALL) == [spec(stages=4), spec(split_k=2, stages=4)]


def test_siblings_are_the_nearest_settings_of_the_leaders():
    near, far = spec(split_k=2, stages=8), spec(split_k=3, stages=8)
    untried_us = {far: 1, near: 2, spec("b", stages=2): 3, spec("c"): 0}
    leaders = [spec(split_k=2, stages=4), spec("b")]
    assert siblings(leaders, untried_us, SMALL) == [near, spec("b", stages=2)]
