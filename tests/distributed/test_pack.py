import re
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rank_jobs import FEATURES, table
from support import assert_same, refused, write_parquet

import rowlane as rl
from rowlane._queue.ranks import Ranks
from rowlane._records.layout import RECORDS
from rowlane.distributed import _cpu, _meeting, _shards


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    for day in range(6):
        write_parquet(folder / f"{day}.parquet", table(5000, day))
    return folder


def files_in(folder):
    return [path.suffix for path in folder.iterdir()]


def test_ranks_on_one_host_give_what_one_process_does(launcher, days, cache):
    results = launcher.run("pack_as_one_process_does", 3, days, ["one", "one", "one"])
    assert results == [("127.0.0.1", 0)] * 3
    assert files_in(cache / "one") == [".rowlane"] * 4  # data from memory leaves nothing


def test_ranks_on_two_hosts_give_what_one_process_does(launcher, days, cache, two_hosts):
    a, b = two_hosts
    results = launcher.run("pack_as_one_process_does", 3, days, "aba", hosts=[a, b, a])
    assert results == [(a.address, 1), (b.address, 2), (a.address, 1)]
    assert files_in(cache / "a") == files_in(cache / "b") == [".rowlane"] * 4


def test_ranks_read_only_their_share_and_then_reuse_the_pack(launcher, days, cache, two_hosts):
    calls = launcher.run("count_reads", 2, days, hosts=two_hosts)
    assert calls == [[set("012"), set()], [set("345"), set()]]
    assert files_in(cache) == [".rowlane"]  # the hosts share this folder


def test_each_rank_may_have_its_own_copy_of_the_files(launcher, days):
    launcher.run("pack_own_copy", 2, days)


def test_the_table_of_these_tests_needs_every_kind_of_finding_merged(days):
    layout = rl.open(days).pack(FEATURES)._store.layout[RECORDS]
    price, spiky, _, _, sparse = [one for group in layout.groups for one in group.fields][:5]
    assert (price.codec, spiky.codec, sparse.codec) == ("scaled", "scaled", "dict")
    assert np.isnan(price.table[:1].view(np.float64))
    assert len(spiky.table) > 10


def test_an_outlier_that_only_one_rank_sees_changes_no_value(launcher, tmp_path):
    values = np.random.default_rng(0).integers(1000, size=(2, 20_000))
    values[1, -1] = 2**40
    for number, part in enumerate(values):
        write_parquet(tmp_path / f"{number}.parquet", {"x": part})
    launcher.run("pack_with_an_outlier", 2, tmp_path)


def test_views_work_over_mapped_and_remote_shards(launcher, two_hosts):
    assert launcher.run("take_views_of_shards", 2) == [True, True]
    assert launcher.run("take_views_of_shards", 2, hosts=two_hosts) == [True, True]


def test_shards_are_sources_of_a_mixture(launcher, two_hosts):
    for hosts in None, two_hosts:
        first, second = launcher.run("mix_shards", 2, hosts=hosts)
        assert sorted(first + second) == sorted([*range(90), *range(90), *range(80, 90)])


def test_a_subgroup_packs_without_the_other_ranks(launcher, days):
    launcher.run("pack_in_a_subgroup", 3, days)


@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_a_program_without_a_group_packs_alone(placement):
    dataset = rl.open({"i": np.arange(5)})
    with rl.distributed.pack(dataset, ["i"], placement=placement) as rows:
        assert_same(rows.take(range(5)), dataset.read(["i"]))
    with refused(TypeError, "takes a dataset"):
        rl.distributed.pack("clicks.parquet", ["i"], placement=placement)


def test_ranks_that_disagree_are_all_told_about_what(launcher, days):
    launcher.run("disagree", 3, days)


def test_an_error_on_one_rank_reaches_the_others_with_its_cause(launcher, days, cache):
    errors = launcher.run("fail_on_one_rank", 3, days)
    causes = ["Did you mean 'plain'", "not 'spread'", "null", "null", "ROWLANE_CACHE"]
    causes += ["has 1,000 of memory", "cannot listen"]
    for cause, (first, odd, last) in zip(causes, zip(*errors, strict=True), strict=True):
        assert cause in odd
        assert not odd.startswith("PeerLostError")
        for other in first, last:
            assert re.fullmatch(f"PeerLostError: rank 1 on .* failed with {re.escape(odd)}", other)
    assert not [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("placement", "number", "cause"),
    [("local", signal.SIGKILL, "died"), ("sharded", signal.SIGSTOP, "silent for 3 seconds")],
)
def test_a_rank_that_dies_or_freezes_fails_the_others(launcher, days, placement, number, cause):
    with launcher.job("be_struck_while_packing", 3, days, placement, number) as job:
        for outcome in job.outcomes([0, 2]):
            assert outcome.status == 1
            assert re.search(f"PeerLostError: rank 1 on .* is lost: .*{cause}", outcome.output)


@pytest.mark.parametrize("ending", ["returns", 0])
def test_a_rank_that_exits_normally_serves_until_the_others_close(launcher, two_hosts, ending):
    assert launcher.run("read_on_after_rank_1", 2, ending, hosts=two_hosts) == [None, None]


def test_ranks_part_at_exit_although_python_starts_no_more_threads(launcher):
    launcher.run("exit_without_threads", 2)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("raises", "failed with RuntimeError: the loss is NaN"),
        ("raises within", "failed with RuntimeError: the loss is NaN"),
        ("closes finally", "failed with RuntimeError: the loss is NaN"),
        (3, "failed with SystemExit: 3"),
        ("is killed", "is lost"),
    ],
)
def test_a_rank_that_fails_does_not_wait_and_the_others_hear_why(launcher, ending, cause):
    with launcher.job("read_on_after_rank_1", 2, ending) as job:
        reader, failed = job.outcomes()
    assert failed.status != 0
    assert re.match(f"rank 1 on .* {cause}", reader.result or ""), reader.output


def test_a_killed_host_fails_the_reader(launcher, two_hosts):
    with launcher.job("read_on_after_rank_1", 2, "is killed", hosts=two_hosts) as job:
        reader, _ = job.outcomes()
    assert re.match("rank 1 on .* is lost", reader.result or ""), reader.output


def test_a_reader_outlasts_an_outage_but_not_a_frozen_host(launcher, two_hosts):
    with launcher.job("read_through_outages", 2, hosts=two_hosts) as job:
        (reader,) = job.outcomes([0])
    assert "    rows.take(everything)\n" in reader.output
    assert re.search("PeerLostError: rank 1 on .* is lost: .*did not answer", reader.output)


def test_sharded_rows_refuse_what_they_cannot_do(launcher):
    launcher.run("misuse_sharded_rows", 2)


def test_ranks_listen_where_the_others_reach_them_unless_told_otherwise(launcher, two_hosts):
    first, second = two_hosts
    second.ip(f"address add 10.0.0.3/24 dev {second.interface}")
    addresses = launcher.run("meet_at_a_name_for_loopback", 2, "10.0.0.3", hosts=two_hosts)
    assert addresses == [first.address, "10.0.0.3"]


def test_a_group_that_spans_hosts_never_listens_on_loopback(monkeypatch):
    monkeypatch.delenv("ROWLANE_HOST", raising=False)
    with refused(OSError, "Set ROWLANE_HOST"):
        _meeting._reachable_address(["127.0.1.1", "127.0.0.1"], 0)


@given(st.lists(st.integers(1, 1000), max_size=30), st.integers(1, 9))
def test_shares_cover_all_parts_in_order_and_are_even(sizes, members):
    ranks = Ranks()
    ranks.size = members
    shares = ranks.shares(sizes)
    assert [number for share in shares for number in share] == list(range(len(sizes)))
    assert len(shares) == members
    for share in shares:
        own = sum(sizes[number] for number in share)
        assert abs(own - sum(sizes) / members) <= max(sizes, default=0)


@given(st.lists(st.sampled_from([0, 1, 7, 2**33]), min_size=1, max_size=70).filter(any))
def test_rows_are_found_among_any_shards_also_beyond_2_to_the_32(counts):
    firsts = np.cumsum([0, *counts])
    shards = np.zeros(len(counts), _cpu.Shard.dtype)
    shards["stop"], shards["origin"] = firsts[1:], (np.arange(len(counts)) << 44) - firsts[:-1] * 92
    starts = np.clip(np.concatenate([firsts, firsts - 1]), 0, firsts[-1] - 1)
    addresses, lines = np.empty(len(starts), np.int64), _cpu.Lines.new(width=1)
    fetch = _shards.native_fetch(shards, 92, lines, np.zeros(1, np.int64))
    assert fetch(starts.ctypes.data, len(starts), 1, addresses.ctypes.data, 0) == _cpu.DONE
    expected = np.searchsorted(firsts, starts, side="right") - 1
    assert_same(addresses, (expected << 44) + (starts - firsts[expected]) * 92)


def test_copies_that_differ_in_the_middle_are_refused(launcher, tmp_path):
    launcher.run("pack_copies_that_differ_in_the_middle", 2, tmp_path)
