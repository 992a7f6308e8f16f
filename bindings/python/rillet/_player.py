"""`rillet_player`"""

import threading
import time
import weakref
from collections.abc import Iterator
from ctypes import c_int64 as Count
from ctypes import sizeof
from dataclasses import dataclass, fields
from typing import Any, Unpack

from . import _abi
from ._decoder import FORMATS, PixelFormat
from ._encoder import pixels_of
from ._exit import CALLS
from ._library import Handle, c_int64, call
from ._object import Object, Place
from ._options import options_of
from ._schemas import Updates
from ._tensors import Borrowed, copy_of, dense_tensor

# A wait is cut into pieces, between which Python handles Ctrl-C.
_SECONDS_BETWEEN_LOOKS = 0.05
# A player's thread must not outlast the interpreter, which tears down CUDA's libraries as it exits.
_RUNNING: "weakref.WeakSet[Handle]" = weakref.WeakSet()


def _release_players() -> None:
    for handle in list(_RUNNING):
        handle.release()


CALLS.after_stop.append(_release_players)


@dataclass(frozen=True)
class Frame:
    """A frame of a player, and its counters. `rillet_player_frame` describes each field."""

    # [height, width, channels]: a NumPy array, or with `frames_on_device` a `View`. It owns its memory.
    pixels: Any
    index: int
    change: int
    input_index: int
    input_time: float
    ready_time: float
    time: float
    now: float
    late_frames: int
    dropped_frames: int
    dropped_inputs: int


class Snapshot:
    """The request with which `Model.player` goes on from an earlier block. It holds a fork of that block's KV cache."""

    def __init__(self, request: Handle) -> None:
        self._request = request


class Player(Object):
    """A stream that plays on a thread of the library's. Any thread may use it. Iterating gives each frame when it is due."""

    _KIND = "player"

    def __init__(self, handle: Handle, place: Place) -> None:
        super().__init__(handle, place)
        _RUNNING.add(handle)
        options = self.describe()["options"]
        _, self._dtype, self._channels = FORMATS[options["format"]]
        self._is_on_device = options["frames_on_device"]
        # Another thread's take would end the loan of a frame that is being copied.
        self._taking = threading.Lock()
        self.done = False

    def take(self) -> Frame | None:
        """The frame that is due, unless it has been taken. It never waits. `done` tells when the video has ended."""
        raw = _abi.PlayerFrame(sizeof(_abi.PlayerFrame))
        with self._taking:
            call("player_take", self._handle, raw)
            self.done = bool(raw.done)
            if not raw.is_new:
                return None
            device = self._place.device if self._is_on_device else _abi.Device(_abi.DEVICE_CPU, 0)
            lent = dense_tensor(raw.data, device, self._dtype, [raw.height, raw.width, self._channels])
            pixels = self._view_of(lent) if self._is_on_device else copy_of(lent)
        return Frame(pixels, *(getattr(raw, field.name) for field in fields(Frame)[1:]))

    def wait(self, timeout: float | None = None) -> Frame | None:
        """Takes the next frame once it is due. It gives None at the end of the video, or after `timeout` seconds."""
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        while (frame := self.take()) is None and not self.done and (left := end - time.monotonic()) > 0:
            call("player_wait", self._handle, min(left, _SECONDS_BETWEEN_LOOKS))
        return frame

    def __iter__(self) -> Iterator[Frame]:
        return iter(self.wait, None)

    def steer(self, **updates: Unpack[Updates]) -> int:
        """Queues updates of the stream, and never waits. A frame has them once its `change` is at least the result."""
        change = Count()
        call("player_steer", self._handle, options_of(updates, self._place.cuda_stream), change)
        return change.value

    def input(self, frames: object, format: PixelFormat | None = None) -> None:
        """Copies a frame of any size, or several, for the stream's `inputs`. It never waits for the stream."""
        tensor = Borrowed(frames, self._place.cuda_stream, "the frames")
        call("player_input", self._handle, pixels_of(tensor, format))

    def snapshot(self, frame: int) -> Snapshot:
        """With `snapshots=True`, the start of the block that has this frame, which was taken just now."""
        return Snapshot(self._child("options", "player_snapshot", c_int64(frame, "the frame")))
