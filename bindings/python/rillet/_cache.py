"""`rillet_cache`"""

from typing import Any, Unpack

from ._interrupts import interruptible
from ._library import c_int64, call
from ._media import with_files_read
from ._object import results
from ._options import options_of
from ._saving import Stateful
from ._schemas import CacheUpdates

# The update that the interface of caches gives as pixels.
_PIXELS = {"image": {"type": "tensor"}}


class Cache(Stateful):
    """The keys, values and position of one context. A call that is given it takes a fork."""

    _KIND = "cache"

    def append(self, **context: Unpack[CacheUpdates]) -> None:
        """Runs the model over more context."""
        options = options_of(with_files_read(dict(context), _PIXELS), self._place.cuda_stream)
        interruptible(lambda: call("cache_append", self._handle, options))

    def truncate(self, length: int) -> None:
        """Keeps the first items, as the description's `length` counts them."""
        call("cache_truncate", self._handle, c_int64(length, "the length", least=0))

    def export(self) -> dict[str, Any]:
        """The options with which `Model.cache` makes an equal cache."""
        return results("cache_export", self._handle)
