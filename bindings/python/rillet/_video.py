"""A sampler and a decoder, as an iterator of frames."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from . import _abi
from ._decoder import Decoder
from ._errors import Error
from ._interrupts import interruptible
from ._sampler import Sampler, Step

Frames = TypeVar("Frames", covariant=True)


class Video(Generic[Frames]):
    """Gives each block's frames, as [count, height, width, channels]. After Ctrl-C it goes on where it stopped."""

    def __init__(
        self, sampler: Sampler, decoder: Decoder, take: Callable[[int | None], Frames | None], length: int | None
    ) -> None:
        self.sampler, self.decoder = sampler, decoder
        self._take, self._frames_left = take, length
        self._blocks_in_decoder, self._sampled = 0, False
        # A step outlasts a push that fails, so that no block is skipped.
        self._step: Step | None = None

    def update(self, **updates: Any) -> None:
        """Steers the video from the next block that is started, as with `prompt` or `cut`."""
        self.sampler.update(**updates)

    def __iter__(self) -> Iterator[Frames]:
        return self

    def __next__(self) -> Frames:
        while self._frames_left != 0:
            # The next block is queued before an unfinished one is waited for, so that a GPU is never idle.
            while not self._sampled and self._blocks_in_decoder < 2 and not self.decoder.ready():
                interruptible(self._advance, self.sampler._interrupt)
            try:
                frames = self._take(self._frames_left)
            except Error:
                # A fault in the sampler reaches the decoder too, and is the cause.
                self.sampler.wait()
                raise
            if frames is not None:
                self._blocks_in_decoder -= 1
                if self._frames_left is not None:
                    self._frames_left -= len(frames)  # type: ignore[arg-type]
                return frames
            if self._sampled:
                break
            # The decoder needs more latents before it gives a frame.
            self._blocks_in_decoder = 0
        self.sampler.wait()
        raise StopIteration

    def _advance(self) -> None:
        step = self._step = self._step or self.sampler.step()
        if step.ready:
            self.decoder._push(self.sampler._output(step.ready, _abi.DEVICE_ANY))
            self._blocks_in_decoder += 1
        self._sampled, self._step = step.done, None

    def close(self) -> None:
        self.sampler.close()
        self.decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
