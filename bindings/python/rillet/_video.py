"""A sampler and a decoder, as an iterator of frames."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, Unpack

import numpy as np

from . import _abi
from ._decoder import Decoder, PixelFormat
from ._errors import Error, InvalidArgumentError, UnsupportedError
from ._interrupts import interruptible
from ._library import c_int64
from ._media import File, Origin, VideoFile, write
from ._progress import ProgressBar
from ._sampler import Sampler, Step
from ._schemas import Updates
from ._tensors import Array
from ._video_state import VideoState

Frames = TypeVar("Frames", covariant=True)


class Video(Generic[Frames]):
    """Gives each block's frames, as [count, height, width, channels]. After Ctrl-C it goes on where it stopped."""

    def __init__(
        self,
        sampler: Sampler,
        decoder: Decoder,
        take: Callable[[Decoder, PixelFormat, int | None], Frames | None],
        *,
        format: PixelFormat,
        length: int | None,
        origin: Origin,
        progress_bar: bool | None,
    ) -> None:
        self.sampler, self.decoder = sampler, decoder
        self.fps: int = origin["description"]["fps"]
        self._take, self._format, self._frames_left, self._origin = take, format, length, origin
        self._streams, self._bar = origin["sampler"]["task"] == "stream", ProgressBar(progress_bar)
        self._blocks_in_decoder, self._sampled = 0, False
        # A step outlasts a push that fails, so that no block is skipped.
        self._step: Step | None = None
        # Blocks that have left the decoder, and have not been given to the caller.
        self._waiting: list[Any] = []

    def update(self, **updates: Unpack[Updates]) -> None:
        """Steers the video from the next block that is started, as with `prompt` or `cut`."""
        self.sampler.update(**updates)
        self._origin["command"] = ""

    def __iter__(self) -> Iterator[Frames]:
        return self

    def __next__(self) -> Frames:
        return self._next(None)

    def _next(self, most: int | None) -> Frames:
        """The next block, or its first `most` frames."""
        # No command makes the rest of a video.
        self._origin["command"] = ""
        if self._frames_left == 0 or (not self._waiting and not self._decode_block()):
            self._bar.close()
            self.sampler.wait()
            raise StopIteration
        frames = self._waiting.pop(0)
        count = min(limit for limit in (len(frames), most, self._frames_left) if limit is not None)
        if count < len(frames):
            frames, self._waiting[:0] = frames[:count], [frames[count:]]
        if self._frames_left is not None:
            self._frames_left -= count
        if self._streams:
            self._bar.advance("frame", count, self._frames_left if most is None else most - count)
        return frames  # type: ignore[no-any-return]

    def _decode_block(self) -> bool:
        """Adds a block to those that wait, unless the video has ended."""
        while True:
            # The next block is queued before an unfinished one is waited for, so that a GPU is never idle.
            while not self._sampled and self._blocks_in_decoder < 2 and not self.decoder.ready():
                interruptible(self._advance, self.sampler._interrupt)
            try:
                frames = self._take(self.decoder, self._format, self._frames_left)
            except Error:
                # A fault in the sampler reaches the decoder too, and is the cause.
                self.sampler.wait()
                raise
            if frames is not None:
                self._blocks_in_decoder -= 1
                self._waiting.append(frames)
                return True
            if self._sampled:
                return False
            # The decoder needs more latents before it gives a frame.
            self._blocks_in_decoder = 0

    def _advance(self) -> None:
        step = self._step = self._step or self.sampler.step()
        if step.ready:
            self.decoder._push(self.sampler._output(step.ready, _abi.DEVICE_ANY))
            self._blocks_in_decoder += 1
        self._sampled, self._step = step.done, None
        if self._bar.is_shown and not self._streams:
            # Else the bar would run ahead of the device.
            self.sampler.wait()
            self._bar.advance("step", 1, step.steps_left)

    def _check_on_host(self) -> None:
        if self._take is not Decoder.take:
            raise UnsupportedError("a video of views cannot be saved; make it with `stream`")

    def save(self: "Video[Array]", path: File, *, frames: int | None = None, metadata: bool = True) -> VideoFile:
        """Writes the next `frames`, or all that are left, to an .mp4 or a .y4m file. The video can go on afterwards."""
        self._check_on_host()
        count = self._frames_left if frames is None else c_int64(frames, "`frames`", least=1)
        if count is None and self._streams:
            raise InvalidArgumentError("this video is endless, so give `frames`")
        if self._frames_left == 0:
            raise InvalidArgumentError("this video has no frames left to save")

        def blocks(left: int | None) -> Iterator[Array]:
            while left != 0:
                try:
                    block = self._next(left)
                except StopIteration:
                    return
                left = None if left is None else left - len(block)
                yield block

        sampler = self.sampler.describe()
        origin: Origin = self._origin | {"sampler": sampler, "flags": [] if count is None else [f"--frames={count}"]}
        if frames is not None and "pixel_frames" in origin["given"]:
            # A stream starts alike whatever its length, and a clip does not.
            origin |= {"given": origin["given"] | {"pixel_frames": None}} if self._streams else {"command": ""}
        size = (sampler["height"], sampler["width"]) if {"height", "width"} <= sampler.keys() else None
        try:
            write(path, blocks(count), fps=self.fps, format=self._format, size=size, origin=origin if metadata else None)
        finally:
            self._bar.close()
        return VideoFile(Path(path).absolute())

    def save_state(self: "Video[Array]", path: File) -> None:
        """Writes what `Model.resume` needs to give the frames that follow. The video itself can go on too."""
        self._check_on_host()
        if self._step is not None:
            self._advance()
        while (frames := self.decoder.take(self._format)) is not None:
            self._waiting.append(frames)
        self._blocks_in_decoder = 0
        waiting = (np.concatenate(self._waiting), self._format) if self._waiting else None
        VideoState(self.sampler.to_bytes(), self.decoder.to_bytes(), self._frames_left, self._sampled, waiting).write(path)

    def close(self) -> None:
        self._bar.close()
        self._waiting.clear()
        self.sampler.close()
        self.decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
