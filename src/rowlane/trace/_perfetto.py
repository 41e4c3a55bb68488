"""Events as Perfetto's protobuf. Traces of several processes can be joined end to end."""

from __future__ import annotations

import functools
import os
import random
import sys
import time
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from rowlane.trace._events import Kind, Mark, Series, TraceEvent, Track, now, text

MAX_REMEMBERED = 4096  # tracks and templates; a job may make any number of queues and names
_VARINT_BYTES = 9
_PLACEHOLDER = 0x7A7B7C7D7E7F7172  # its varint is not UTF-8, so no name can contain it


class Encoder:
    def __init__(self) -> None:
        # Its own generator: the job may have seeded the global one alike on every rank.
        self._process = random.Random().getrandbits(62) | 1
        self._sequence = self._process % (2**31 - 2) + 2
        self._tracks: dict[Track, int] = {}
        self._templates: dict[tuple[Kind, Track, str], list[bytes]] = {}
        # The wall clock lines up processes and hosts, and the monotonic one never jumps.
        self._to_wall_clock = time.time_ns() - now()

    def header(self) -> bytes:
        trace = Trace()
        name = os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""
        rank = os.environ.get("RANK")
        descriptor = self._packet(trace).track_descriptor
        descriptor.uuid, descriptor.process.pid = self._process, os.getpid()
        descriptor.process.process_name = text(name if rank is None else f"{name} rank {rank}")
        return trace.SerializeToString()

    def encode(self, events: list[TraceEvent]) -> bytes:
        """Most packets differ from an earlier one only in numbers, and are made from a template."""
        marks = [event for event in events if isinstance(event, Mark)]
        times = self._stamps(np.array([mark.time for mark in marks], np.int64)).tobytes()
        pieces: list[bytes] = []
        for at, mark in zip(range(0, len(times), _VARINT_BYTES), marks, strict=True):
            if mark.kind is Kind.COUNTER:
                head, middle, tail = self._template(mark.kind, mark.track, "", pieces)
                pieces += (
                    head,
                    times[at : at + _VARINT_BYTES],
                    middle,
                    _varint(mark.arguments),
                    tail,
                )
            elif mark.arguments or mark.arrows_out or mark.arrows_in:
                pieces.append(self._serialize(mark, mark.time + self._to_wall_clock, pieces))
            else:
                head, tail = self._template(mark.kind, mark.track, mark.name, pieces)
                pieces += head, times[at : at + _VARINT_BYTES], tail
        for series in (event for event in events if isinstance(event, Series)):
            fixed = self._template(series.kind, series.track, series.name, pieces)
            numbers = [
                self._stamps(series.times),
                *([] if series.values is None else [_varints(series.values)]),
            ]
            columns = [
                np.tile(np.frombuffer(one, np.uint8), (len(series.times), 1)) for one in fixed
            ]
            for at, varints in enumerate(numbers):
                columns.insert(2 * at + 1, varints)
            pieces.append(np.hstack(columns).tobytes())
        return b"".join(pieces)

    def _stamps(self, times: Any) -> Any:
        return _varints(times + self._to_wall_clock)

    def _template(self, kind: Kind, track: Track, name: str, pieces: list[bytes]) -> list[bytes]:
        """A packet, cut where its time and a counter's value go. A varint may be padded."""
        if (template := self._templates.get((kind, track, name))) is None:
            if len(self._templates) >= MAX_REMEMBERED:
                self._templates.clear()
            value = _PLACEHOLDER if kind is Kind.COUNTER else None
            packet = self._serialize(Mark(kind, 0, track, name, value), _PLACEHOLDER, pieces)
            template = self._templates[kind, track, name] = packet.split(_varint(_PLACEHOLDER))
        return template

    def _packet(self, trace: Any) -> Any:
        return trace.packet.add(trusted_packet_sequence_id=self._sequence)  # else it is dropped

    def _unique(self, number: object) -> int:
        return (self._process + hash(number)) % 2**64

    def _describe(self, track: Track, pieces: list[bytes]) -> int:
        trace, is_thread = Trace(), track.thread and not track.is_queue
        if len(self._tracks) >= MAX_REMEMBERED:
            self._tracks.clear()
        descriptor = self._packet(trace).track_descriptor
        descriptor.uuid = self._tracks[track] = self._unique(track.thread if is_thread else track)
        if is_thread:
            descriptor.thread.pid, descriptor.thread.tid = os.getpid(), track.thread
            descriptor.thread.thread_name = track.name
        else:
            descriptor.name, descriptor.parent_uuid = track.name, self._process
            if not track.is_queue:
                descriptor.counter.SetInParent()
        pieces.append(trace.SerializeToString())
        return descriptor.uuid

    def _serialize(self, mark: Mark, timestamp: int, pieces: list[bytes]) -> bytes:
        """One packet. If its track is new, that one's description first goes to `pieces`."""
        trace, track = Trace(), self._tracks.get(mark.track) or self._describe(mark.track, pieces)
        packet = self._packet(trace)
        packet.timestamp, event = timestamp, packet.track_event
        event.type, event.track_uuid = mark.kind, track
        if mark.name:
            event.name = mark.name
        if mark.kind is Kind.COUNTER:
            event.counter_value = mark.arguments
        elif mark.arguments:
            for name, value in mark.arguments.items():
                _annotate(event.debug_annotations.add(name=name), value)
        if mark.arrows_out or mark.arrows_in:
            event.flow_ids.extend(map(self._unique, mark.arrows_out))
            event.terminating_flow_ids.extend(map(self._unique, mark.arrows_in))
        return trace.SerializeToString()


@functools.lru_cache(maxsize=256)
def _varint(number: int) -> bytes:
    return bytes([*(number >> shift & 0x7F | 0x80 for shift in range(0, 56, 7)), number >> 56])


def _varints(numbers: Any) -> Any:
    digits = (numbers[:, None] >> np.arange(0, 7 * _VARINT_BYTES, 7)).astype(np.uint8) | 0x80
    digits[:, -1] &= 0x7F
    return digits


def _annotate(annotation: Any, value: Any) -> None:
    if isinstance(value, bool):
        annotation.bool_value = value
    elif isinstance(value, int):
        setattr(annotation, "int_value" if value < 2**63 else "uint_value", value)
    elif isinstance(value, float):
        annotation.double_value = value
    elif isinstance(value, dict):
        for name, item in value.items():
            _annotate(annotation.dict_entries.add(name=name), item)
    elif isinstance(value, list):
        for item in value:
            _annotate(annotation.array_values.add(), item)
    else:
        annotation.string_value = value
