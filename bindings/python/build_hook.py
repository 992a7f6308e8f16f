"""Builds the library, the plugins and the program, and puts an installed tree of them inside the wheel.

For another platform's wheel, `RILLET_WHEEL_TREE` names a tree that is already installed, and `RILLET_WHEEL_PLATFORM` its tag.
"""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# What only a linker or a compiler reads. A wheel holds no links, so `librillet.so` would also become a second copy.
UNUSED = shutil.ignore_patterns("include", "pkgconfig", "cmake", "librillet.so", "*.lib", "*.a", "*.def")


class NativeTree(BuildHookInterface[Any]):
    def build_into(self, tree: Path) -> Path:
        if not shutil.which("cargo"):
            raise RuntimeError("building rillet needs cargo on the PATH")
        subprocess.run(["cargo", "build", "--release", "--workspace", "--locked"], cwd=self.root, check=True)
        build = Path(self.root, os.environ.get("CARGO_TARGET_DIR") or "target", "release")
        subprocess.run([build / "rillet-tools", "install", build, tree], check=True)
        return tree

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            # An editable install reads the package where it is.
            self.build_into(Path(self.root, "bindings/python/rillet/native"))
        else:
            tree = os.environ.get("RILLET_WHEEL_TREE") or self.build_into(Path(self.scratch.name, "installed"))
            native = shutil.copytree(tree, Path(self.scratch.name, "native"), ignore=UNUSED)
            build_data["force_include"][str(native)] = "rillet/native"
        platform = os.environ.get("RILLET_WHEEL_PLATFORM") or sysconfig.get_platform()
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + platform.replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
