"""Starts the `rillet` program that is inside the package."""

import sys

from ._library import NATIVE, show_nvidia_wheels
from ._platform import PROGRAM, become


def main() -> None:
    show_nvidia_wheels()
    become(NATIVE / PROGRAM, sys.argv[1:])


if __name__ == "__main__":
    main()
