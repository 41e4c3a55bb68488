"""Packing for `placement="local"`: one whole pack for each cache folder.

The ranks that share a folder write their own records straight into one draft, and then fetch the
other ranks' between them. No lock is held meanwhile: on a file system that hosts share, one would
wait for the lock while its holder waited for that one's records.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rowlane._dataset import cache
from rowlane._dataset.dataset import Dataset
from rowlane._errors import DataError
from rowlane._features.kinds.base import Feature
from rowlane._queue import Steps
from rowlane._queue.ranks import Ranks
from rowlane._records.container import Container, Draft
from rowlane._stores.rows import PackedRows
from rowlane._system.files import drafting
from rowlane._system.mapping import MappedFile
from rowlane._writing.plan import PackPlan
from rowlane._writing.writer import draft_for, side_sections, syncing, write_records
from rowlane.distributed._team import Team

COPY_BYTES = 16 << 20

_DRAFT = "draft"


class Site(Ranks):
    """The ranks that write one file. All sites make their exchanges together."""

    def __init__(self, team: Team, place: object) -> None:
        places = team.gather([team.members[team.rank].host, place])
        self._team = team
        self.ranks = [rank for rank, one in enumerate(places) if one == places[team.rank]]
        self.rank, self.size = self.ranks.index(team.rank), len(self.ranks)

    def exchange(self, values: Sequence[Any]) -> list[Any]:
        by_rank = dict(zip(self.ranks, values, strict=True))
        received = self._team.exchange([by_rank.get(rank) for rank in range(self._team.size)])
        return [received[rank] for rank in self.ranks]

    def check(self) -> None:
        self._team.check()


def pack_locally(team: Team, dataset: Dataset, features: Mapping[str, Feature]) -> PackedRows:
    key = dataset._key(features)
    found = None if key is None else cache.find(key)
    if all(team.gather(found is not None)) and found is not None:
        return found
    folder = Path(tempfile.gettempdir()) if key is None else cache.cache_folder()
    with cache._writing(folder, "TMPDIR" if key is None else "ROWLANE_CACHE"):
        folder.mkdir(parents=True, exist_ok=True)
        status = folder.stat()
        site = Site(team, [status.st_dev, status.st_ino, key])
        if key is not None and site.rank == 0:
            cache.trim()
        with _shared_draft(site, folder, keeps_name=key is not None) as (descriptor, path):
            with syncing(descriptor) if site.rank == 0 else contextlib.nullcontext():
                _fill(team, site, dataset, features, descriptor, key)
            if key is not None and site.rank == 0:
                cache.adopt(key, descriptor, path)
            team.barrier()
            found = None if key is None else cache.find(key)
            return PackedRows(Container(descriptor, None)) if found is None else found


@contextlib.contextmanager
def _shared_draft(site: Site, folder: Path, *, keeps_name: bool) -> Iterator[tuple[int, Path]]:
    with contextlib.ExitStack() as stack:
        name = ""
        if site.rank == 0:
            _, path = stack.enter_context(drafting(folder, 0o666 if keeps_name else 0o600))
            name = path.name
        path = folder / site.gather(name)[0]
        file = stack.enter_context(path.open("r+b", buffering=0))
        site.barrier()
        if not keeps_name:
            path.unlink(missing_ok=True)
        yield file.fileno(), path


def _fill(
    team: Team,
    site: Site,
    dataset: Dataset,
    features: Mapping[str, Feature],
    descriptor: int,
    key: str | None,
) -> None:
    def begin(plan: PackPlan) -> Draft:
        os.ftruncate(descriptor, 0)
        site.barrier()
        draft = draft_for(plan, descriptor, key)
        site.barrier()  # each has checked that the disk has room, before any of it is taken
        return draft

    plan, draft = write_records(*dataset._prepared(features, team), begin)
    if site.size < team.size:
        team.agent.register(_DRAFT, MappedFile(descriptor).bytes)
        team.barrier()
        _copy_from_other_sites(team, site, plan, draft)
    # TCP's own checksum is too weak for terabytes.
    if len(set(team.gather(draft.seal(side_sections(plan), site)))) > 1:
        raise DataError("the hosts' packs differ, so a network or a disk is faulty. Pack again.")


def _copy_from_other_sites(team: Team, site: Site, plan: PackPlan, draft: Draft) -> None:
    pieces = []
    for section, record in plan.sections.items():
        firsts = plan.member_firsts(section)
        for rank in sorted(set(range(team.size)) - set(site.ranks)):
            span = range(firsts[rank] * record.size, firsts[rank + 1] * record.size)
            pieces += [
                (rank, section, span[at : at + COPY_BYTES])
                for at in range(0, len(span), COPY_BYTES)
            ]

    def copy(number: int) -> Steps:
        rank, section, span = pieces[number]
        data, stream = np.empty(len(span), np.uint8), draft.stream(section, span.start)
        place = [(draft.start_of(section) + span.start, len(span))]
        team.wait([(rank, team.peers[rank].read(_DRAFT, place, out=data))])
        stream.write(data)
        stream.flush()
        yield len(span)

    site.run(copy, [len(span) for _, _, span in pieces], label="Copying from other hosts")
