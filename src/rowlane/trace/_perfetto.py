"""Events as Perfetto's protobuf. Traces of several processes can be joined end to end."""

from __future__ import annotations

import os
import random
import sys
import time
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from rowlane.trace._events import Kind, Mark, Series, TraceEvent, Track, now, text

MAX_TRACKS = 4096  # that are remembered; a job may make any number of queues
_VARINT_BYTES = 9
_SOME_TIME, _SOME_VALUE = 0x7A7B7C7D7E7F7172, 0x7172737475767778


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
            track = self._tracks.get(event.track) or self._describe(trace, event.track)
            if isinstance(event, Series):
                series.append(self._encode_series(event, track))
            else:
                self._add(trace, event, track, event.time + self._to_wall_clock)
        return b"".join([trace.SerializeToString(), *series])

    def _packet(self, trace: Any) -> Any:
        return trace.packet.add(trusted_packet_sequence_id=self._sequence)  # else it is dropped

    def _unique(self, number: object) -> int:
        return (self._process + hash(number)) % 2**64

    def _describe(self, trace: Any, track: Track) -> int:
        is_thread = track.thread and not track.is_queue
        if len(self._tracks) >= MAX_TRACKS:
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
        return descriptor.uuid

    def _add(self, trace: Any, mark: Mark, track: int, timestamp: int) -> None:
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

    def _encode_series(self, series: Series, track: int) -> bytes:
        """Copies of one packet with the numbers written over, since a varint may be padded."""
        trace, value = Trace(), None if series.values is None else _SOME_VALUE
        self._add(trace, Mark(series.kind, 0, series.track, series.name, value), track, _SOME_TIME)
        template = trace.SerializeToString()
        packets = np.tile(np.frombuffer(template, np.uint8), (len(series.times), 1))
        for marker, numbers in (
            (_SOME_TIME, series.times + self._to_wall_clock),
            (value, series.values),
        ):
            if marker is not None:
                at = template.index(_varints(np.array([marker])).tobytes())
                packets[:, at : at + _VARINT_BYTES] = _varints(numbers)
        return packets.tobytes()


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
