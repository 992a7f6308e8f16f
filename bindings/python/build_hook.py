"""Builds the library, the plugins and the program, and puts an installed tree of them inside the wheel."""

import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeTree(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if missing := [tool for tool in ("cargo", "make") if not shutil.which(tool)]:
            raise RuntimeError(f"building rillet needs {' and '.join(missing)} on the PATH")
        # An editable install reads the package where it is.
        self.scratch = tempfile.TemporaryDirectory()
        tree = Path(self.root, "bindings/python/rillet/native") if version == "editable" else Path(self.scratch.name)
        subprocess.run(["make", "install", f"PREFIX={tree}", "DESTDIR="], cwd=self.root, check=True)
        if version != "editable":
            # A wheel holds no links, so this one would become a second copy.
            (tree / "lib/librillet.so").unlink()
            for folder in ("lib/pkgconfig", "lib/cmake", "include"):
                shutil.rmtree(tree / folder)
            build_data["force_include"][str(tree)] = "rillet/native"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
