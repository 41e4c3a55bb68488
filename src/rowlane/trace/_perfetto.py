"""Events as Perfetto's protobuf. Traces of several processes can be joined end to end."""

from __future__ import annotations

import os
import random
import sys
import time

import numpy as np
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import DebugAnnotation, Trace, TracePacket

from rowlane.trace._events import Kind, Mark, Series, TraceEvent, Track, now, text

MAX_TRACKS = 4096  # that are remembered; a job may make any number of queues
_PLACEHOLDER = 0x7A7B7C7D7E7F7172  # its varint is not UTF-8, so no name can contain it


class Encoder:
    def __init__(self) -> None:
        # Its own generator: the job may have seeded the global one alike on every rank.
        self._process = random.Random().getrandbits(62) | 1
        self._sequence = self._process % (2**31 - 2) + 2
        self._tracks: dict[Track, int] = {}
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
        trace, series = Trace(), []
        for event in events:
            if event.track not in self._tracks:
                self._describe(trace, event.track)
            if isinstance(event, Mark):
                self._add(trace, event, event.time + self._to_wall_clock)
            else:
                series.append(self._encode_series(event))
        return b"".join([trace.SerializeToString(), *series])

    def _encode_series(self, series: Series) -> bytes:
        """Copies of one packet, with each time and value spliced in.

        Building every packet takes 14 times as long, which adds a quarter to a Loader's epoch.
        """
        trace, mark = Trace(), Mark(series.kind, 0, series.track, series.name, value=_PLACEHOLDER)
        self._add(trace, mark, _PLACEHOLDER)
        first, *rest = (
            np.broadcast_to(np.frombuffer(part, np.uint8), (len(series.times), len(part)))
            for part in trace.SerializeToString().split(_PLACEHOLDER_VARINT)
        )
        columns = [first, _varints(series.times + self._to_wall_clock), rest[0]]
        if series.values is not None:
            columns += _varints(series.values), rest[1]
        return np.hstack(columns).tobytes()

    def _packet(self, trace: Trace) -> TracePacket:
        return trace.packet.add(trusted_packet_sequence_id=self._sequence)  # else it is dropped

    def _unique(self, number: object) -> int:
        return (self._process + hash(number)) % 2**64

    def _describe(self, trace: Trace, track: Track) -> None:
        if len(self._tracks) >= MAX_TRACKS:
            self._tracks.clear()
        is_thread = track.thread and not track.is_queue
        descriptor = self._packet(trace).track_descriptor
        descriptor.uuid = self._tracks[track] = self._unique(track.thread if is_thread else track)
        if is_thread:
            descriptor.thread.pid, descriptor.thread.tid = os.getpid(), track.thread
            descriptor.thread.thread_name = track.name
        else:
            descriptor.name, descriptor.parent_uuid = track.name, self._process
            if not track.is_queue:
                descriptor.counter.SetInParent()

    def _add(self, trace: Trace, mark: Mark, timestamp: int) -> None:
        packet = self._packet(trace)
        packet.timestamp, event = timestamp, packet.track_event
        event.type, event.track_uuid = mark.kind, self._tracks[mark.track]
        if mark.name:
            event.name = mark.name
        if mark.kind is Kind.COUNTER:
            event.counter_value = mark.value
        elif mark.arguments:
            for name, value in mark.arguments.items():
                _annotate(event.debug_annotations.add(name=name), value)
        if mark.arrows_out or mark.arrows_in:
            event.flow_ids.extend(map(self._unique, mark.arrows_out))
            event.terminating_flow_ids.extend(map(self._unique, mark.arrows_in))


def _varints(numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Each padded to nine bytes, which protobuf allows."""
    digits = ((numbers[:, None] >> np.arange(0, 63, 7)) & 0x7F).astype(np.uint8)
    digits[:, :-1] |= 0x80
    return digits


_PLACEHOLDER_VARINT = _varints(np.array([_PLACEHOLDER])).tobytes()


def _annotate(annotation: DebugAnnotation, value: object) -> None:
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
