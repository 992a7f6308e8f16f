"""Compiles every kernel with NVRTC, as the library would, in each variant that its `// check:` lines name."""

import argparse
import ctypes
import re
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = Path(__file__).parent.parent / "kernels"
EXAMPLES = KERNELS.parent / "examples"
TARGETS = ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]
WHEEL = Path(sysconfig.get_path("purelib"), "nvidia/cu13/lib")
# NVRTC opens its built-ins by name, and finds them in a wheel only when they are already loaded.
BUILTINS = ctypes.CDLL(str(next(WHEEL.glob("libnvrtc-builtins.so.*"))))
NVRTC = ctypes.CDLL(str(WHEEL / "libnvrtc.so.13"))


def compile_kernel(source: str, options: list[str]) -> tuple[bytes, str]:
    """The binary, which is empty after a failure, and the compiler's log."""
    program = ctypes.c_void_p()
    NVRTC.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    NVRTC.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(NVRTC, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(NVRTC, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    binary, log = fetch("CUBIN"), fetch("ProgramLog").rstrip(b"\0\n").decode()
    NVRTC.nvrtcDestroyProgram(ctypes.byref(program))
    return binary, log


def directives(text: str, name: str) -> list[str]:
    return re.findall(rf"^// {name}: (.*)$", text, re.MULTILINE)


def check(file: Path, keep: Path | None) -> bool:
    text = file.read_text()
    if file.is_relative_to(EXAMPLES):
        # An outsider's kernel has neither our prelude nor our directives.
        source, variants = text, [""]
    else:
        source = "".join((KERNELS / name).read_text() for name in ["prelude.cuh", *directives(text, "needs"), file.name])
        variants = directives(text, "check")
    passed = bool(variants)
    for target in directives(text, "target") or TARGETS:
        for index, variant in enumerate(variants):
            report = ["--ptxas-options=-v"] if keep else []
            binary, log = compile_kernel(source, [f"-arch={target}", "-std=c++17", "-default-device", *report, *variant.split()])
            if log:
                print(f"{file.name} {target} {variant}\n{log}")
            if keep:
                (keep / f"{file.stem}-{target}-{index}.cubin").write_bytes(binary)
            passed &= bool(binary) and "warning" not in log
    print(f"{file.name}: {len(variants)} variants, {'ok' if passed else 'FAILED'}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=sorted([*KERNELS.glob("*.cu"), *EXAMPLES.rglob("*.cu")]))
    parser.add_argument("--keep", type=Path, help="write the binaries to this folder, and report registers and spills")
    arguments = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        sys.exit(0 if all(list(pool.map(lambda file: check(file, arguments.keep), arguments.files))) else 1)


if __name__ == "__main__":
    main()
