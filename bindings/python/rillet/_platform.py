"""What differs between Linux and Windows."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

if sys.platform == "win32":
    LIBRARY, PROGRAM = "bin/rillet.dll", "bin/rillet.exe"
    NVIDIA_FOLDERS = ["nvidia/*/bin", "nvidia/*/bin/x86_64"]

    def after_fork(action: Callable[[], None]) -> None:
        """Windows has no fork."""

    def become(program: Path, arguments: list[str]) -> NoReturn:
        # `execv` would give the console back at once, and lose the exit code. The program gets each Ctrl-C too, and handles it.
        for interrupt in signal.SIGINT, signal.SIGBREAK:
            signal.signal(interrupt, lambda *_: None)
        sys.exit(subprocess.call([program, *arguments]))

else:
    LIBRARY, PROGRAM = "lib/librillet.so.1", "bin/rillet"
    NVIDIA_FOLDERS = ["nvidia/*/lib"]

    def after_fork(action: Callable[[], None]) -> None:
        os.register_at_fork(after_in_child=action)

    def become(program: Path, arguments: list[str]) -> NoReturn:
        # Python ignores this signal, and the program would inherit that.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execv(program, [program.name, *arguments])
