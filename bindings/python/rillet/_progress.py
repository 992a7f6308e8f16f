"""The progress bar of a video or an image."""

import sys
from typing import Any


class ProgressBar:
    """Shown from its first update. With `is_shown` left as None, it shows at a terminal and in a notebook."""

    def __init__(self, is_shown: bool | None) -> None:
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.is_shown = is_watched if is_shown is None else is_shown
        self._bar: Any = None

    def advance(self, unit: str, count: int, left: int | None) -> None:
        """Adds `count`, after which `left` are to come. Another unit starts another bar."""
        if not self.is_shown:
            return
        if self._bar is None or self._bar.unit != unit:
            from tqdm import tqdm

            self.close()
            self._bar = tqdm(unit=unit, total=None if left is None else count + left, leave=False)
        self._bar.total = None if left is None else self._bar.n + count + left
        self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
