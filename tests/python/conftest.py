import os
import shutil
import threading

import pytest
import torch
from hub_server import Hub
from skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from support import BUILD, ROOT, run

# Tests run side by side, where PyTorch's threads would spin as they wait for one another.
torch.set_num_threads(1)


@pytest.fixture(scope="module")
def built_library():
    """Makes the Python package use it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RILLET_LIBRARY", str(BUILD / "librillet.so"))
        # So that what the package adds is undone.
        patch.setenv("RILLET_CUDA_PATH", os.environ.get("RILLET_CUDA_PATH", ""))
        yield


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installed tree that has since been moved."""
    folder = tmp_path_factory.mktemp("install")
    run("make", "-C", ROOT, "--old-file=build", "install", f"PREFIX={folder}/first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The source as a git repository, whether or not this checkout is one."""
    left_out = shutil.ignore_patterns(".*", "target", "gpu-kit", "golden", "formats", "native")
    folder = shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "rillet", ignore=left_out)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "source"],
    ):
        run("git", "-C", folder, *command)
    return folder


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
