"""What the Loader's tests share."""

import itertools
import json

import rowlane as rl
from rowlane._loader.orders.shuffled import Shuffled

ROWS = 50


def epoch(number, count=ROWS):
    return Shuffled(count, 0, number).rows(0, count).tolist()


def drain(batches):
    return [row for batch in batches for row in batch["i"].tolist()]


def interleaved(loaders):
    return drain(itertools.chain.from_iterable(zip(*loaders, strict=True)))


def resumed(rows, loader, *arguments, **options):
    fresh = rl.Loader(rows, *arguments, **options)
    fresh.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return fresh
