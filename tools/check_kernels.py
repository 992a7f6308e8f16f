"""Compiles every kernel with NVRTC for each architecture, as the library would, in each variant that its `// check:` lines
name. The oldest NVRTC that the library accepts compiles each kernel's first variant too. In a variant, `{name}` stands for that
entry of the architecture's row in kernels/src/architecture.rs.

These fail the check: a warning; a loss of performance that ptxas reports; a spill in a main loop; and shared memory beyond the
card's. A kernel's `// shared:` line gives its dynamic shared memory, and a `// blocks:` line how many blocks must fit on an SM.

It also checks the CUDA sources against what the crate `rillet-kernels` declares: the entry points of each source, and the
size and the field offsets of each struct that both languages use.
"""

import argparse
import ctypes
import json
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from spills import spills_in_main_loops

ROOT = Path(__file__).parent.parent
# What CUDA keeps of an SM's shared memory for each block.
RESERVED_BYTES = 1024
# NVRTC has no <cstddef>, and this is how its front end spells `offsetof`.
OFFSET = "#define OFFSET(type, field) __INTADDR__(&((type*)0)->field)\n"


def open_nvrtc(wheel: str, major: int) -> ctypes.CDLL:
    folder = Path(sysconfig.get_path("purelib"), "nvidia", wheel, "lib")
    # NVRTC opens its built-ins by name, and finds them in a wheel only when they are already loaded.
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(folder / f"libnvrtc.so.{major}"))


NEWEST, OLDEST = open_nvrtc("cu13", 13), open_nvrtc("cuda_nvrtc", 12)


@dataclass
class Unit:
    """One translation unit."""

    file: Path
    source: str
    variants: list[str]
    # Each target's row of the table of architectures.
    targets: dict[str, dict[str, int]]
    # None for a kernel that Rust does not declare.
    entries: set[str] | None
    blocks: int = 1


def compile_kernel(source: str, options: list[str], nvrtc: ctypes.CDLL = NEWEST) -> tuple[bytes, str]:
    """The binary, which is empty after a failure, and the compiler's log."""
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    binary, log = fetch("CUBIN"), fetch("ProgramLog").rstrip(b"\0\n").decode()
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return binary, log


def directives(text: str, name: str) -> list[str]:
    return re.findall(rf"^// {name}: (.*)$", text, re.MULTILINE)


def targets_of(manifest: dict[str, Any]) -> dict[str, dict[str, int]]:
    return {f"sm_{number}{'a' * row['wgmma']}": row for number, row in manifest["architectures"]}


def declared_units(manifest: dict[str, Any], folder: Path) -> list[Unit]:
    """The crate's sources as they are in `folder`, each followed by assertions of the layouts that Rust has."""
    used = {name for source in manifest["sources"] for name in source["files"]}
    present = {path.relative_to(folder).as_posix() for path in folder.glob("*/**/*.cu*")}
    if strays := (present ^ used) | ({shared["file"] for shared in manifest["shared"]} - used):
        sys.exit(f"the files in {folder} and those that its crate declares differ in: {', '.join(sorted(strays))}")
    units = []
    for source in manifest["sources"]:
        files = source["files"]
        texts = [f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in files]
        facts = [fact for shared in manifest["shared"] if shared["file"] in files for fact in shared["facts"]]
        assertions = [f'static_assert({what} == {value}, "in Rust, {what} is {value}");\n' for what, value in facts]
        shared, only = directives(texts[-1], "shared"), directives(texts[-1], "target")
        if "extern __shared__" in texts[-1] and not shared:
            sys.exit(f"{files[-1]} has dynamic shared memory, and no `// shared:` line")
        # ptxas reports the size of this array, with the few bytes of any other global data.
        arrays = [f"__device__ char dynamic_shared_memory[{size}];\n" for size in shared]
        text = "".join([*texts, '#line 1 "layouts"\n', OFFSET, *assertions, *arrays])
        targets = {name: row for name, row in targets_of(manifest).items() if not only or name in only}
        blocks = max(map(int, directives(texts[-1], "blocks")), default=1)
        units.append(Unit(folder / files[-1], text, directives(texts[-1], "check"), targets, set(source["entries"]), blocks))
    return units


def faults_of(binary: bytes, log: str, blocks: int, card_bytes: int) -> list[str]:
    if not binary or "warning" in log or "Performance Loss" in log:
        return [log]
    faults = []
    dynamic, fixed = (max(map(int, re.findall(rf"(\d+) bytes {kind}", log)), default=0) for kind in ("gmem", "smem"))
    if blocks * (dynamic + fixed + RESERVED_BYTES) > card_bytes + RESERVED_BYTES:
        faults.append(f"{blocks} x {dynamic + fixed} bytes of shared memory are more than the card's {card_bytes}")
    if re.search(r"[1-9]\d* bytes spill", log) and (spills := spills_in_main_loops(binary)):
        faults.append(f"spills in a main loop: {'; '.join(spills)}")
    return faults


def check(unit: Unit, only: list[str] | None, keep: Path | None) -> bool:
    name = f"{unit.file.parent.name}/{unit.file.name}"
    passed = bool(unit.variants)
    for target, row in unit.targets.items():
        if only and target not in only:
            continue
        entries = set()
        for index, (variant, nvrtc) in enumerate([*product(unit.variants, [NEWEST]), *product(unit.variants[:1], [OLDEST])]):
            macros = variant.format(**row)
            options = [f"-arch={target}", "-std=c++17", "-default-device", "--ptxas-options=-v", *macros.split()]
            binary, log = compile_kernel(unit.source, options, nvrtc)
            faults = faults_of(binary, log, unit.blocks, row["shared_bytes"])
            if faults or keep:
                print(f"{name} {target} {macros}{' with the oldest NVRTC' * (nvrtc is OLDEST)}", *faults or [log], sep="\n")
            if keep:
                (keep / f"{unit.file.parent.name}-{unit.file.stem}-{target}-{index}.cubin").write_bytes(binary)
            passed &= not faults
            # Each entry point has a section for its parameters.
            entries |= {entry.decode() for entry in re.findall(rb"\.nv\.constant0\.(\w+)", binary)}
        if passed and unit.entries not in (None, entries):
            print(f"{name} {target} has the entry points {sorted(entries)}; Rust declares {sorted(unit.entries or [])}")
            passed = False
    print(f"{name}: {len(unit.variants)} variants, {'ok' if passed else 'FAILED'}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the .cu files to check; all by default")
    parser.add_argument("--build", type=Path, default=ROOT / "target/release", help="the folder of a build of the workspace")
    parser.add_argument("--kernels", type=Path, default=ROOT / "kernels", help="the folder of the CUDA sources")
    parser.add_argument("--target", action="append", help="compile only for this, such as sm_86; it may be repeated")
    parser.add_argument("--keep", type=Path, help="write the binaries to this folder, and report registers and spills")
    arguments = parser.parse_args()
    manifest = json.loads(subprocess.check_output([arguments.build / "rillet-kernel-manifest"]))
    targets = targets_of(manifest)
    if set(arguments.target or []) - set(targets):
        parser.error(f"the targets are {', '.join(targets)}")
    # An example's kernel has neither our prelude nor our directives.
    examples = [Unit(file, file.read_text(), [""], targets, None) for file in sorted((ROOT / "examples").rglob("*.cu"))]
    units = {unit.file.resolve(): unit for unit in [*declared_units(manifest, arguments.kernels), *examples]}
    if unknown := [str(file) for file in arguments.files if file.resolve() not in units]:
        parser.error(f"not a kernel's .cu file: {', '.join(unknown)}")
    chosen = [units[file.resolve()] for file in arguments.files] or units.values()
    with ThreadPoolExecutor() as pool:
        sys.exit(0 if all(list(pool.map(lambda unit: check(unit, arguments.target, arguments.keep), chosen))) else 1)


if __name__ == "__main__":
    main()
