"""The three systems, and how this machine compiles for each and runs its programs."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from support import BUILD, ROOT, run

HERE, DEMO = Path(__file__).parent, ROOT / "examples/demo/model"
# Together more than the 260 characters of Windows' older calls, and in no single code page.
AWKWARD_FOLDER = Path(*["modèle 模型 🦊 " + "x" * 90] * 3)


@dataclass
class System:
    build: Path
    compiler: str
    emulator: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    is_windows: bool = False

    def program(self, name):
        return self.build / (name + ".exe" * self.is_windows)

    def compile(self, source, folder, *flags):
        """A client of the library, or with `-shared` a plugin."""
        endings = [".exe", ".dll"] if self.is_windows else ["", ".so"]
        out = folder / (source.stem + endings["-shared" in flags])
        # The library's SONAME has a number that its file in a build lacks.
        (folder / "librillet.so.1").unlink(missing_ok=True)
        (folder / "librillet.so.1").symlink_to(self.build / "librillet.so")
        link = [f"-L{self.build}", "-lrillet", f"-Wl,-rpath,{folder}"] * ("-shared" not in flags)
        run(self.compiler, "-std=gnu99", "-Wall", "-Werror", f"-I{ROOT}/include", *flags, source, *link, "-o", out)
        return out

    def start(self, *command, env=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        variables = os.environ | self.variables | (env or {})
        return subprocess.Popen([*self.emulator, *map(str, command)], env=variables, **pipes | options)

    def attempt(self, *command, input=b"", **options):
        with self.start(*command, **options) as process:
            output, messages = process.communicate(input)
        return process.returncode, output, messages.decode(errors="replace")

    def run(self, *command, **options):
        status, output, messages = self.attempt(*command, **options)
        assert status == 0, f"status {status}: {messages}"
        return output


def build_of(target):
    return BUILD.parent / target / "release"


def linux():
    return System(BUILD, "cc")


def arm():
    # A processor with NEON and without the later extensions, which qemu emulates slowly.
    emulator = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu"]
    return System(build_of("aarch64-unknown-linux-gnu"), "aarch64-linux-gnu-gcc", emulator)


def windows(folder):
    """Wine, with a drive C: of its own in `folder`."""
    build = build_of("x86_64-pc-windows-gnu")
    variables = {
        "WINEPREFIX": str(folder),
        "WINEPATH": str(build),
        "WINEDEBUG": "-all",
        # These parts of Wine are turned off because they would open dialogs or change the user's desktop menus.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
        "LC_ALL": "C.UTF-8",
    }
    # start.exe returns the program's Windows exit code. The Linux exit status is unreliable, because Wine may hang or crash
    # when a program exits while a thread is ending. If Linux kills the program, start.exe returns 0, so tests check output too.
    system = System(build, "x86_64-w64-mingw32-gcc", ["wine", "start.exe", "/exec"], variables, is_windows=True)
    # Wine's services would inherit a test's pipes, and keep them open.
    quiet = {"env": os.environ | variables, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "check": True}
    subprocess.run(["wineserver", "--persistent"], **quiet)
    subprocess.run(["wine", "wineboot", "--init"], **quiet)
    if not (random := folder / "drive_c/windows/system32/bcryptprimitives.dll").exists():
        run(system.compiler, "-shared", HERE / "bcryptprimitives.c", "-ladvapi32", "-o", random)
    return system
