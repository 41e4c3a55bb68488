"""`rl.Features`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from rowlane._errors import ArgumentTypeError, FileError, file_error, unknown_name
from rowlane._features import matching, saved
from rowlane._features.chunks import Table
from rowlane._features.kinds.base import Feature
from rowlane._features.saved import MAGIC, Saved
from rowlane._system.files import local_path, refuse_to_destroy, replacing, write_at
from rowlane._types import Device, PathName

if TYPE_CHECKING:  # these use Features, and so do the modules that methods import
    from rowlane._features.output import Batch
    from rowlane._features.requests.encoder import Encoder
    from rowlane._features.requests.inputs import Request
    from rowlane._features.summary import Taken

MAX_ENCODERS = 64


class Features(Mapping[str, Feature]):
    """A dict of features whose columns, types, statistics and vocabularies are frozen.

    `Dataset.fit` and `Rows.features` give one. Each feature has a `dtype`, a `shape` and `sizes`;
    one of ids has a `size`, and a vocabulary its `values`.

    Args:
        features: Fitted features by name.

    Example:
        >>> fitted = rl.open({"city": ["Rome", "Oslo", "Rome"]}).fit({"c": rl.vocab("city")})
        >>> fitted["c"].values.to_pylist()
        ['Rome', 'Oslo']
    """

    __module__ = "rowlane"  # checkpoints hold this name

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = dict(features)
        self._encoders: dict[tuple[str, ...] | None, Encoder] = {}

    def __getitem__(self, name: str) -> Feature:
        if name not in self._features:
            raise unknown_name("feature", name, self._features)
        return self._features[name]

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"<rowlane.Features {list(self._features)}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Features, ({},), Saved(self).to_bytes()

    def __setstate__(self, data: bytes) -> None:
        self._features = saved.parse(data, "a pickle")

    def save(self, path: PathName) -> None:
        """Writes one file, which `Features.load` reads without the training data.

        Args:
            path: A new file, or one that holds features. Any other is left alone.

        Example:
            >>> fitted.save("cities.features")
        """
        target = local_path(path, "Features.save")
        try:
            refuse_to_destroy(target, "a file of features", MAGIC)
            with replacing(target.resolve()) as descriptor:
                offset = 0
                for piece in Saved(self).pieces(with_indexes=True):
                    write_at(descriptor, memoryview(piece), offset)
                    offset += len(piece)
        except FileError:
            raise
        except OSError as error:
            raise file_error("save features to", path, error) from error

    @classmethod
    def load(cls, path: PathName) -> Features:
        """Reads what `save` wrote, in this release or an earlier one.

        Large vocabularies are mapped from the file, so processes share them.

        Args:
            path: The file.

        Example:
            >>> fitted.save("cities.features")
            >>> rl.Features.load("cities.features") == fitted
            True
        """
        source = local_path(path, "Features.load")
        try:
            return Features(saved.load(source))
        except FileError:
            raise
        except OSError as error:
            raise file_error("load features from", path, error) from error

    def encode(
        self,
        request: Request,
        *,
        features: Iterable[str] | None = None,
        device: Device | None = None,
    ) -> Batch:
        """What `Dataset.read` would give for these rows, in microseconds. It is thread-safe.

        Args:
            request: A dict from columns' names to values, which is one row, or a list of them. A
                missing key is null, and any other is ignored. Times may be ISO text.
            features: The names of those to give; by default all.
            device: Gives tensors there, in place of NumPy arrays.

        Example:
            >>> fitted.encode([{"city": "Oslo"}, {"city": "Lima"}, {}])
            {'c': array([3, 1, 0])}
        """
        names = None if features is None else _names(features)
        return (self._encoders.get(names) or self._encoder(names)).encode(request, device)

    def _encoder(self, names: tuple[str, ...] | None) -> Encoder:
        from rowlane._features.requests.encoder import Encoder

        if len(self._encoders) >= MAX_ENCODERS:
            self._encoders.clear()
        chosen = {name: self[name] for name in (self if names is None else names)}
        return self._encoders.setdefault(names, Encoder(chosen))

    def extend(self, dataset: Table) -> Features:
        """These features, with a dataset's new values appended to their vocabularies.

        Every id, edge and statistic stays, so a model needs only further rows in its embedding
        tables, and `rl.concat` joins packs from before and after. The sizes of integers grow too.

        Args:
            dataset: From `rl.open`. `min_count` applies to its rows alone, and `max_size` to the
                whole vocabulary.

        Example:
            >>> fitted.extend(rl.open({"city": ["Lima", "Oslo"]}))["c"].values.to_pylist()
            ['Rome', 'Oslo', 'Lima']
        """
        from rowlane._features import fit

        if not hasattr(dataset, "_parts"):
            raise ArgumentTypeError(f"extend takes a dataset from rl.open, not {type(dataset)}")
        grown = fit.extend(self._features, dataset)
        return Features({name: fit.detached(feature) for name, feature in grown.items()})

    def describe(self, data: Table | Taken | None = None) -> str:
        """A table for people, with a line for each column of each feature.

        Args:
            data: A dataset or packed rows, whose nulls, unknown values and ranges it then shows.

        Example:
            >>> print(fitted.describe(rl.open({"city": ["Lima", "Oslo", "Rome", None]})))
            feature  of           type   nulls  unknown  min  max  size
            c        vocab(city)  int64  25.0%    25.0%    0    3     4
        """
        from rowlane._features import summary

        if data is None:
            return summary.as_text(self, {})
        if hasattr(data, "_parts"):
            return summary.as_text(self, summary.tally_table(self, cast(Table, data)))
        if not isinstance(data, summary.Taken):
            raise ArgumentTypeError(f"describe takes a dataset or packed rows, not {type(data)}")
        return summary.as_text(self, summary.tally_rows(data, list(self)))


def _names(features: Iterable[str]) -> tuple[str, ...]:
    try:
        hash(names := (features,) if isinstance(features, str) else tuple(features))
    except TypeError:
        raise ArgumentTypeError(f"features must be a list of names, not {features!r}") from None
    return names


def definitions_json(features: Mapping[str, Feature]) -> str:
    return Saved(features).text


def definition(feature: Feature) -> str:
    """A digest of what decides a feature's values, which its measured sizes do not."""
    return hashlib.sha256(definitions_json({"": matching.bare(feature)}).encode()).hexdigest()[:16]


def covering(packs: Sequence[Features], origins: Sequence[str] = ()) -> Features:
    """Features that hold for several packs, which must agree but for sizes and extensions."""
    return Features(matching.covering_all(packs, origins))


def from_bytes(data: bytes, origin: str) -> Features:
    return Features(saved.parse(data, origin))
