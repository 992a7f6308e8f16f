"""Starts the `rillet` program that is inside the package."""

import os
import signal
import sys

from ._library import NATIVE, show_nvidia_wheels


def main() -> None:
    show_nvidia_wheels()
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(NATIVE / "bin/rillet", ["rillet", *sys.argv[1:]])


if __name__ == "__main__":
    main()
