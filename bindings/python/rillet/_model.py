"""`rillet_model`, and the usual requests in one call each."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ._cache import Cache
from ._decoder import Decoder, Pictures, PixelFormat, check_format
from ._errors import InternalError, UnsupportedError
from ._interrupts import interruptible
from ._library import Handle, c_string
from ._object import Object, results
from ._options import options_of
from ._sampler import Sampler
from ._saving import File, storage_of
from ._tensors import Array, View
from ._video import Video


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

    def cache(self, **options: Any) -> Cache:
        return Cache(self._make("cache", "cache_create", options), self._place)

    def _load(self, kind: str, saved: File | bytes) -> Handle:
        return interruptible(lambda: self._child(kind, f"{kind}_load", storage_of(saved)))

    def load_sampler(self, saved: File | bytes) -> Sampler:
        """One that was saved with this model, from its file or its bytes."""
        return Sampler(self._load("sampler", saved), self._place)

    def load_decoder(self, saved: File | bytes) -> Decoder:
        return Decoder(self._load("decoder", saved), self._place)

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
        return self._video(Decoder.take, format, {"prompt": prompt, **options})

    def stream_views(self, prompt: str | None = None, *, format: PixelFormat = "rgb8", **options: Any) -> Video[View]:
        """The same on the runtime's device, as read-only views that each own their memory."""
        return self._video(Decoder.take_view, format, {"prompt": prompt, **options})

    def _video(
        self, take: Callable[[Decoder, PixelFormat, int | None], Pictures | None], format: PixelFormat, options: dict[str, Any]
    ) -> Video[Pictures]:
        check_format(format)
        description = self.describe()
        if "fps" not in description or "decoder" not in description["schema"]["tasks"]:
            raise UnsupportedError(f"the {description['family']} family makes no video")
        sampler, decoder = self.sampler(**options), self.decoder()
        if first := sampler.describe().get("first_pixel_frame", 0):
            # The video goes on from a cache, so the decoder must have seen the frames before it.
            for latent_frame in sampler.read("cached_latents"):
                decoder.push(latent_frame[None])
                decoder.take()
        length = options.get("pixel_frames")
        return Video(sampler, decoder, partial(take, decoder, format), None if length is None else int(length) - first)

    def image(self, prompt: str | None = None, *, format: PixelFormat = "rgb8", **options: Any) -> Array:
        """A picture, as [height, width, channels]."""
        check_format(format)
        with self.sampler("image", prompt=prompt, **options) as sampler, self.decoder() as decoder:
            for _ in sampler:
                # Else Ctrl-C would wait for every step that a GPU has queued.
                sampler.wait()
            decoder.push(sampler.view("latents"))
            if (pictures := decoder.take(format, 1)) is None:
                raise InternalError("the decoder gave no picture")
            return pictures.squeeze(0)

    def text(self, prompt: str | None = None, **options: Any) -> Iterator[str]:
        """A reply, in pieces as they are written."""
        sampler = self.sampler("text", prompt=prompt, **options)
        return filter(None, (sampler.read("text").tobytes().decode() for _ in sampler))
