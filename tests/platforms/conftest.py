import os
import shutil
import subprocess
import threading

import pytest
import systems
from hub_server import Hub


@pytest.fixture(scope="session")
def linux():
    return systems.linux()


@pytest.fixture(scope="session")
def arm():
    return systems.arm()


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wine")
    system = systems.windows(folder)
    yield system
    subprocess.run(["wineserver", "--kill"], env=os.environ | system.variables, check=True)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(params=["windows", "arm"])
def other(request):
    """Each system but this machine's."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
