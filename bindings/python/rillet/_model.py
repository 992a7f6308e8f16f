"""`rillet_model`, and the usual requests in one call each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Unpack

from ._cache import Cache
from ._decoder import Decoder, Frames, PixelFormat, check_format
from ._encoder import Encoder
from ._errors import InternalError, InvalidArgumentError, UnsupportedError
from ._interrupts import interruptible
from ._library import Handle, c_int64, c_string
from ._media import File, Image, Origin, with_files_read
from ._object import Object, results
from ._options import options_of
from ._player import Player, Snapshot
from ._progress import ProgressBar
from ._sampler import Sampler
from ._saving import storage_of
from ._schemas import (
    CacheOptions,
    DecoderOptions,
    DeriveOptions,
    EncoderOptions,
    ImageOptions,
    PlayerOptions,
    SamplerOptions,
    TextOptions,
    VideoOptions,
)
from ._tensors import Array, View
from ._video import Video
from ._video_state import VideoState

# The tasks that generate video, in order of preference. docs/interfaces.md describes them.
_VIDEO_TASKS = "stream", "generate", "video"


def _video_task(description: dict[str, Any]) -> str | None:
    """The task with which a model generates video: its default one, unless that is for something else."""
    tasks, default = description["schema"]["tasks"], description["default_task"]
    if "fps" not in description or "decoder" not in tasks:
        return None
    return default if default in _VIDEO_TASKS else next((name for name in _VIDEO_TASKS if name in tasks), default)


def _given(prompt: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(options) if prompt is None else {"prompt": prompt, **options}


class Model(Object):
    """Weights that never change. Keyword arguments are the options that `rillet info` lists."""

    _KIND = "model"
    # For the metadata of outputs: the model's name or path, and the options of loading that were given.
    _source: dict[str, Any]
    _is_derived = False

    @cached_property
    def _description(self) -> dict[str, Any]:
        """For the entries that never change."""
        return self.describe()

    def _with_files(self, task: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        schema = self._description["schema"]["tasks"].get(task or self._description["default_task"], {})
        return with_files_read(dict(options), schema.get("options", {}))

    def _origin(self, command: str, sampler: Sampler, given: Mapping[str, Any]) -> Origin:
        described = sampler.describe()
        schema = self._description["schema"]["tasks"][described["task"]]["options"]
        names = [name for name, value in given.items() if value is not None]
        is_repeatable = not self._is_derived and all(schema[name]["type"] != "cache" for name in names if name in schema)
        return self._source | {
            "description": {name: value for name, value in self._description.items() if name != "schema"},
            "command": command if is_repeatable else "",
            "sampler": described,
            "given": dict.fromkeys(names, True),
            "flags": [],
        }

    def _make(self, kind: str, maker: str, values: Mapping[str, Any], *before: object) -> Handle:
        options = options_of(values, self._place.cuda_stream)
        return interruptible(lambda: self._child(kind, maker, *before, options))

    def sampler(self, task: str | None = None, /, **options: Unpack[SamplerOptions]) -> Sampler:
        """Starts a request, of the model's `default_task` unless another is given."""
        name = None if task is None else c_string(task, "the task")
        return Sampler(self._make("sampler", "sampler_create", self._with_files(task, options), name), self._place)

    def decoder(self, **options: Unpack[DecoderOptions]) -> Decoder:
        return Decoder(self._make("decoder", "decoder_create", options), self._place)

    def encoder(self, **options: Unpack[EncoderOptions]) -> Encoder:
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
        **options: Unpack[PlayerOptions],
    ) -> Player:
        """Plays a stream by the clock, from a prompt or from a snapshot. The named arguments are the player's own options."""
        own = {"format": format, "frames_on_device": frames_on_device, "fps": fps, "paced": paced, "decoder": decoder}
        own |= {"margin_seconds": margin_seconds, "input_frames": input_frames, "snapshots": snapshots}
        if not isinstance(prompt, Snapshot):
            request = options_of(self._with_files("stream", _given(prompt, options)), self._place.cuda_stream)
        elif options:
            raise InvalidArgumentError(f"a snapshot has the stream's options, so `{next(iter(options))}` cannot be given")
        else:
            request = prompt._request
        return Player(self._make("player", "player_create", own, request), self._place)

    def cache(self, **options: Unpack[CacheOptions]) -> Cache:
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

    def derive(self, **options: Unpack[DeriveOptions]) -> "Model":
        """A model that differs by these options, and shares the rest."""
        model = Model(self._make("model", "model_derive", options), self._place)
        model._source, model._is_derived = self._source, True
        return model

    def run(self, task: str, /, **options: Any) -> dict[str, Any]:
        """The outputs of a stateless task, such as `encode_text`."""
        name, request = c_string(task, "the task"), options_of(self._with_files(task, options), self._place.cuda_stream)
        return interruptible(lambda: results("model_run", self._handle, name, request))

    def stream(
        self,
        prompt: str | None = None,
        *,
        format: PixelFormat = "rgb8",
        progress_bar: bool | None = None,
        **options: Unpack[VideoOptions],
    ) -> Video[Array]:
        """A video in NumPy arrays. It is endless, if the model can be, unless `pixel_frames` gives its length."""
        return self._video(Decoder.take, format, progress_bar, _given(prompt, options))

    def stream_views(
        self,
        prompt: str | None = None,
        *,
        format: PixelFormat = "rgb8",
        progress_bar: bool | None = None,
        **options: Unpack[VideoOptions],
    ) -> Video[View]:
        """As `stream`, but on the runtime's device, in read-only views that each own their memory."""
        return self._video(Decoder.take_view, format, progress_bar, _given(prompt, options))

    def resume(self, path: File, *, format: PixelFormat = "rgb8", progress_bar: bool | None = None) -> Video[Array]:
        """The rest of a video, from the file of `Video.save_state` or of `rillet video --save-state`."""
        check_format(format)
        state = VideoState.read(path)
        if state.waiting and state.waiting[1] != format:
            raise InvalidArgumentError(f"the state has frames in {state.waiting[1]}, so give that as `format`")
        sampler, decoder = self.load_sampler(state.sampler), self.load_decoder(state.decoder)
        # A stream that was stopped after all the frames that were asked for goes on without end.
        length = state.frames_left if state.is_sampled else state.frames_left or None
        origin = self._origin("", sampler, {})
        video = Video(sampler, decoder, Decoder.take, format=format, length=length, origin=origin, progress_bar=progress_bar)
        video._sampled, video._waiting = state.is_sampled, [state.waiting[0]] if state.waiting else []
        return video

    def _video(
        self,
        take: Callable[[Decoder, PixelFormat, int | None], Frames | None],
        format: PixelFormat,
        progress_bar: bool | None,
        options: dict[str, Any],
    ) -> Video[Frames]:
        check_format(format)
        description = self._description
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
        length, origin = None if length is None else int(length) - first, self._origin("video", sampler, options)
        return Video(sampler, decoder, take, format=format, length=length, origin=origin, progress_bar=progress_bar)

    def image(
        self,
        prompt: str | None = None,
        *,
        format: PixelFormat = "rgb8",
        progress_bar: bool | None = None,
        **options: Unpack[ImageOptions],
    ) -> Image:
        """An image, as [height, width, channels]. A family with no task `image` gives the first frame of a video."""
        pixels, origin = self._image(format, progress_bar, _given(prompt, options))
        image = pixels.view(Image)
        image._format, image._origin = format, origin
        return image

    def _image(self, format: PixelFormat, progress_bar: bool | None, options: dict[str, Any]) -> tuple[Array, Origin]:
        check_format(format)
        description = self._description
        tasks, task = description["schema"]["tasks"], _video_task(description)
        if "image" not in tasks and task is not None:
            if task != "stream" and "pixel_frames" in tasks[task]["options"]:
                # A stream is stopped at its first frame, but a clip is denoised whole.
                options.setdefault("pixel_frames", 1)
            with self._video(Decoder.take, format, progress_bar, options) as video:
                if (block := next(video, None)) is None:
                    raise InternalError("the video ended without a frame")
                return block[:1].copy().squeeze(0), self._origin("image", video.sampler, options)
        with self.sampler("image", **options) as sampler, ExitStack() as decoders, closing(ProgressBar(progress_bar)) as bar:
            # A decoder that cannot be made fails before the first step.
            decoder = decoders.enter_context(self.decoder())
            for step in sampler:
                # Else Ctrl-C would wait for every step that a GPU has queued.
                sampler.wait()
                bar.advance(*(("token", 1, None) if step.ready == "text" else ("step", 1, step.steps_left)))
            if further := sampler.describe().get("decoder_options"):
                decoder = decoders.enter_context(self.decoder(**further))
            decoder.push(sampler.view("latents"))
            if (frames := decoder.take(format, 1)) is None:
                raise InternalError("the decoder gave no image")
            return frames.squeeze(0), self._origin("image", sampler, options)

    def text(self, prompt: str | None = None, **options: Unpack[TextOptions]) -> Iterator[str]:
        """A reply, in pieces as they are written."""
        sampler = self.sampler("text", **_given(prompt, options))
        return filter(None, (sampler.read("text").tobytes().decode() for _ in sampler))
