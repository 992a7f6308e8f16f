"""`rillet_model`, and the usual requests in one call each."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from ._cache import Cache
from ._decoder import Decoder, Frames, PixelFormat, check_format
from ._encoder import Encoder
from ._errors import InternalError, InvalidArgumentError, UnsupportedError
from ._interrupts import interruptible
from ._library import Handle, c_int64, c_string
from ._object import Object, results
from ._options import options_of
from ._player import Player, Snapshot
from ._sampler import Sampler
from ._saving import File, storage_of
from ._tensors import Array, View
from ._video import Video

# The tasks that generate video, in order of preference. docs/interfaces.md describes them.
_VIDEO_TASKS = "stream", "generate", "video"


def _video_task(description: dict[str, Any]) -> str | None:
    """The task with which a model generates video: its default one, unless that is for something else."""
    tasks, default = description["schema"]["tasks"], description["default_task"]
    if "fps" not in description or "decoder" not in tasks:
        return None
    return default if default in _VIDEO_TASKS else next((name for name in _VIDEO_TASKS if name in tasks), default)


def _given(prompt: str | None, options: dict[str, Any]) -> dict[str, Any]:
    return options if prompt is None else {"prompt": prompt, **options}


class Model(Object):
    """Weights that never change. Keyword arguments are the options that `rillet info` lists."""

    _KIND = "model"

    def _make(self, kind: str, maker: str, values: dict[str, Any], *before: object) -> Handle:
        options = options_of(values, self._place.cuda_stream)
        return interruptible(lambda: self._child(kind, maker, *before, options))

    def sampler(self, task: str | None = None, /, **options: Any) -> Sampler:
        """Starts a request, of the model's `default_task` unless another is given."""
        name = None if task is None else c_string(task, "the task")
        return Sampler(self._make("sampler", "sampler_create", options, name), self._place)

    def decoder(self, **options: Any) -> Decoder:
        return Decoder(self._make("decoder", "decoder_create", options), self._place)

    def encoder(self, **options: Any) -> Encoder:
        return Encoder(self._make("encoder", "encoder_create", options), self._place)

    def player(
        self,
        prompt: str | Snapshot | None = None,
        *,
        format: PixelFormat = "rgb8",
        frames_on_device: bool = False,
        fps: float | None = None,
        paced: bool = True,
        margin_seconds: float = 0,
        input_frames: int | None = None,
        snapshots: bool = False,
        decoder: dict[str, Any] | None = None,
        **options: Any,
    ) -> Player:
        """Plays a stream by the clock, from a prompt or from a snapshot. The named arguments are the player's own options."""
        own = {"format": format, "frames_on_device": frames_on_device, "fps": fps, "paced": paced, "decoder": decoder}
        own |= {"margin_seconds": margin_seconds, "input_frames": input_frames, "snapshots": snapshots}
        if not isinstance(prompt, Snapshot):
            request = options_of(_given(prompt, options), self._place.cuda_stream)
        elif options:
            raise InvalidArgumentError(f"a snapshot has the stream's options, so `{next(iter(options))}` cannot be given")
        else:
            request = prompt._request
        return Player(self._make("player", "player_create", own, request), self._place)

    def cache(self, **options: Any) -> Cache:
        return Cache(self._make("cache", "cache_create", options), self._place)

    def _load(self, kind: str, saved: File | bytes) -> Handle:
        return interruptible(lambda: self._child(kind, f"{kind}_load", storage_of(saved)))

    def load_sampler(self, saved: File | bytes) -> Sampler:
        """Loads a sampler that was saved with this model, from its file or its bytes."""
        return Sampler(self._load("sampler", saved), self._place)

    def load_decoder(self, saved: File | bytes) -> Decoder:
        return Decoder(self._load("decoder", saved), self._place)

    def load_encoder(self, saved: File | bytes) -> Encoder:
        return Encoder(self._load("encoder", saved), self._place)

    def load_cache(self, saved: File | bytes) -> Cache:
        return Cache(self._load("cache", saved), self._place)

    def derive(self, **options: Any) -> "Model":
        """A model that differs by these options, and shares the rest."""
        return Model(self._make("model", "model_derive", options), self._place)

    def run(self, task: str, /, **options: Any) -> dict[str, Any]:
        """The outputs of a stateless task, such as `encode_text`."""
        name, request = c_string(task, "the task"), options_of(options, self._place.cuda_stream)
        return interruptible(lambda: results("model_run", self._handle, name, request))

    def stream(self, prompt: str | None = None, *, format: PixelFormat = "rgb8", **options: Any) -> Video[Array]:
        """A video in NumPy arrays. It is endless, if the model can be, unless `pixel_frames` gives its length."""
        return self._video(Decoder.take, format, _given(prompt, options))

    def stream_views(self, prompt: str | None = None, *, format: PixelFormat = "rgb8", **options: Any) -> Video[View]:
        """As `stream`, but on the runtime's device, in read-only views that each own their memory."""
        return self._video(Decoder.take_view, format, _given(prompt, options))

    def _video(
        self, take: Callable[[Decoder, PixelFormat, int | None], Frames | None], format: PixelFormat, options: dict[str, Any]
    ) -> Video[Frames]:
        check_format(format)
        description = self.describe()
        if (task := _video_task(description)) is None:
            raise UnsupportedError(f"the {description['family']} family makes no video")
        length = options.get("pixel_frames")
        if task == "stream" and "pixel_frames" not in description["schema"]["tasks"][task]["options"]:
            # This stream takes no length, so the iterator stops it.
            options.pop("pixel_frames", None)
            length = None if length is None else c_int64(length, "`pixel_frames`", least=1)
        sampler, decoder = self.sampler(task, **options), self.decoder()
        if first := sampler.describe().get("first_pixel_frame", 0):
            # The video goes on from a cache, so the decoder must have seen the frames before it.
            for latent_frame in sampler.read("cached_latents"):
                decoder.push(latent_frame[None])
                decoder.take()
        return Video(sampler, decoder, partial(take, decoder, format), None if length is None else int(length) - first)

    def image(self, prompt: str | None = None, *, format: PixelFormat = "rgb8", **options: Any) -> Array:
        """An image, as [height, width, channels]. A family with no task `image` gives the first frame of a video."""
        check_format(format)
        description = self.describe()
        tasks, task = description["schema"]["tasks"], _video_task(description)
        if "image" not in tasks and task is not None:
            if task != "stream" and "pixel_frames" in tasks[task]["options"]:
                # A stream is stopped at its first frame, but a clip is denoised whole.
                options.setdefault("pixel_frames", 1)
            with self.stream(prompt, format=format, **options) as video:
                if (block := next(video, None)) is None:
                    raise InternalError("the video ended without a frame")
                return block[:1].copy().squeeze(0)
        with self.sampler("image", **_given(prompt, options)) as sampler, ExitStack() as decoders:
            # A decoder that cannot be made fails before the first step.
            decoder = decoders.enter_context(self.decoder())
            for _ in sampler:
                # Else Ctrl-C would wait for every step that a GPU has queued.
                sampler.wait()
            if further := sampler.describe().get("decoder_options"):
                decoder = decoders.enter_context(self.decoder(**further))
            decoder.push(sampler.view("latents"))
            if (frames := decoder.take(format, 1)) is None:
                raise InternalError("the decoder gave no image")
            return frames.squeeze(0)

    def text(self, prompt: str | None = None, **options: Any) -> Iterator[str]:
        """A reply, in pieces as they are written."""
        sampler = self.sampler("text", **_given(prompt, options))
        return filter(None, (sampler.read("text").tobytes().decode() for _ in sampler))
