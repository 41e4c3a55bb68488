"""Loaders on real ranks, which confirm that they began each epoch alike."""

import numpy as np

from rowlane._loader.orders.shuffled import Shuffled


def test_any_difference_between_ranks_is_named(launcher):
    launcher.run("loader_jobs.differ_in_turn", 2)


def test_a_difference_is_found_long_before_the_epoch_ends(launcher):
    launcher.run("loader_jobs.differ_and_never_finish", 2)


def test_ranks_that_agree_get_each_row_once(launcher):
    passes = zip(*launcher.run("loader_jobs.agree", 3), strict=True)
    for epoch, (ranks, count) in enumerate(zip(passes, [18, 18, 60], strict=True)):
        seen = [row for step in zip(*ranks, strict=True) for batch in step for row in batch]
        assert seen == Shuffled(60, 1, epoch).rows(0, count).tolist()


def test_a_rank_that_loads_alone_warns_and_then_fails(launcher):
    launcher.run("loader_jobs.evaluate_on_rank_0", 3)


def test_a_slow_rank_is_waited_for_by_the_host_of_the_store(launcher, two_hosts):
    assert launcher.run("loader_jobs.finish_apart", 2, hosts=two_hosts) == [5, 5]


def test_a_difference_is_found_among_passes_that_break_soon(launcher):
    launcher.run("loader_jobs.differ_and_always_break_soon", 2)


def test_a_pass_that_one_rank_has_left_is_no_difference(launcher):
    assert launcher.run("loader_jobs.break_off_other_packs_of_equal_rows", 2) == [15, 15]


def test_a_loader_built_before_the_process_group(launcher):
    steps = zip(*launcher.run("loader_jobs.build_before_the_group", 2), strict=True)
    seen = [row for step in steps for batch in step for row in batch]
    assert seen == Shuffled(50, 0, 0).rows(0, 50).tolist()


def test_ranks_share_shards_in_place_as_they_grow(launcher, tmp_path):
    np.save(tmp_path / "10.npy", np.arange(30))
    np.save(tmp_path / "9.npy", np.arange(30, 50))
    passes = zip(*launcher.run("loader_jobs.list_growing_shards", 2, str(tmp_path)), strict=True)
    for epoch, (ranks, first) in enumerate(zip(passes, [30, 0], strict=True)):
        seen = [row for step in zip(*ranks, strict=True) for batch in step for row in batch]
        assert seen == (first + Shuffled(50 - first, 0, epoch).rows(0, 50 - first)).tolist()


def test_ranks_confirm_their_mixtures(launcher):
    steps = zip(*launcher.run("loader_jobs.mix_and_differ", 2), strict=True)
    seen = [row for step in steps for batch in step for row in batch]
    assert sorted(seen) == [*range(30), *range(100, 110)]
