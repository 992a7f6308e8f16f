import pytest
from support import ROOT, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installed tree that has since been moved."""
    folder = tmp_path_factory.mktemp("install")
    run("make", "-C", ROOT, "--old-file=build", "install", f"PREFIX={folder}/first")
    return (folder / "first").rename(folder / "moved")
