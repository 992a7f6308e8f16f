"""How the processes of a job find one another and their cards, on loopback, with a stand-in for CUDA and NCCL."""

import contextlib
import json
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import BUILD, CHECKPOINTS, ROOT, run, snippets

PORTS = 16
MODEL = CHECKPOINTS / "longlive2-tiny"
# The variables of a rank, a count, a local rank and a job, for jobs that span machines.
LAUNCHERS = {
    "torchrun": ["RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"],
    "mpirun": ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "PMIX_NAMESPACE"],
    "srun": ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_ID"],
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    run("cc", "-shared", "-fPIC", ROOT / "tests/c/stand_in_cuda.c", "-o", folder / "libcuda.so.1")
    for name in "libcuda.so", "libnccl.so.2", "libnvrtc.so.12", "libcublasLt.so.12", "libcudnn.so.9":
        (folder / name).symlink_to("libcuda.so.1")
    return folder


def reserve(count):
    """Sockets on consecutive ports. They do not listen, so a server may take their ports, and no other test will."""
    while True:
        first, held = random.randrange(10000, 15000, 32), [socket.socket() for _ in range(count)]
        try:
            for port, each in enumerate(held, first):
                each.bind(("", port))
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            return held
        except OSError:
            for each in held:
                each.close()


class Cluster:
    def __init__(self, folder, stand_in):
        self.folder, self.processes, self.sockets = folder, [], reserve(1 + PORTS)
        self.master_port = self.sockets[0].getsockname()[1]
        self.variables = {"RILLET_CUDA_PATH": stand_in, "LD_LIBRARY_PATH": stand_in, "MASTER_PORT": self.master_port}

    def start(self, command, job="a", **variables):
        variables = self.variables | {"STAND_IN_REPORTS": self.folder / job} | variables
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        environment = {name: str(value) for name, value in variables.items()}
        self.processes.append(subprocess.Popen(command, env=environment, cwd=self.folder, **options))
        return self.processes[-1]

    def rank(self, rank, count=2, job="a", launcher="torchrun", timeout=60, **variables):
        usual = {"MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": "0,1,2"}
        own = dict(zip(LAUNCHERS[launcher], [rank, count, rank, job], strict=True))
        return self.start([BUILD / "rillet", "info", MODEL, f"--set=ranks_timeout={timeout}"], job, **usual | own | variables)

    def wait_for_listener(self, offset=1):
        """Gives a connection to the rank 0 at that port after MASTER_PORT."""
        while True:
            with contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self.master_port + offset))
            assert all(process.poll() is None for process in self.processes)
            time.sleep(0.02)

    def joined(self, count=2, job="a"):
        """What each rank gave NCCL. All must have rank 0's id."""
        for process in self.processes:
            assert process.wait(120) == 0, process.stderr.read()
        reports = sorted(map(json.loads, (self.folder / job).read_text().splitlines()), key=lambda report: report["rank"])
        places = [(report["rank"], report["ranks"], report["id"], report["comm_id"]) for report in reports]
        assert places == [(rank, count, reports[0]["pid"], "") for rank in range(count)]
        return {name: [report[name] for report in reports] for name in reports[0]}

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
            process.communicate()
        for each in self.sockets:
            each.close()


@pytest.fixture
def cluster(tmp_path, stand_in):
    with contextlib.closing(Cluster(tmp_path, stand_in)) as made:
        yield made


def failure(process):
    assert process.wait(120) != 0
    return process.stderr.read()


def test_the_manuals_torchrun_command_starts_two_nodes(cluster):
    (line,) = [line for line in snippets("docs/parallel.md", "sh")[0].replace("\\\n", "").splitlines() if "torchrun" in line]
    changes = {"HOST:29400": f"127.0.0.1:{cluster.master_port}", "MODEL": MODEL, "8": "2"}
    command = [changes.get(word, word) for word in shlex.split(line)]
    # The ranks meet at this test's own ports, wherever torchrun puts its store.
    wrapper, libraries = cluster.folder / "rillet", cluster.variables.pop("LD_LIBRARY_PATH")
    wrapper.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} MASTER_PORT={cluster.master_port} exec {BUILD}/rillet "$@"\n')
    wrapper.chmod(0o755)
    for cards in "0,1", "2,3":
        path = f"{cluster.folder}:{Path(sys.executable).parent}"
        cluster.start([*command[:1], "--local-addr=127.0.0.1", *command[1:]], PATH=path, CUDA_VISIBLE_DEVICES=cards)
    ranks = cluster.joined(4)
    assert sorted(ranks["card"]) == [0, 1, 2, 3] and ranks["host_id"] == ranks["interface"] == [""] * 4


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_jobs_at_one_port_neither_collide_nor_mix(cluster, launcher):
    cluster.rank(0, job="a", launcher=launcher)
    cluster.wait_for_listener().close()
    cluster.rank(1, job="b", launcher=launcher)
    assert cluster.rank(0, job="b", launcher=launcher).wait(120) == 0
    cluster.rank(1, job="a", launcher=launcher)
    assert cluster.joined(job="a")["id"] != cluster.joined(job="b")["id"]


def test_rank_0_is_reached_though_its_own_name_is_127_0_1_1(cluster):
    cluster.rank(0, MASTER_ADDR="127.0.1.1")
    cluster.rank(1, MASTER_ADDR="127.0.0.1")
    assert cluster.joined()["interface"] == ["", ""]


def test_nccl_comm_id_says_where_rank_0_is_and_does_not_reach_nccl(cluster):
    address = f"localhost:{cluster.master_port + 1}"
    cluster.rank(0, MASTER_ADDR="", MASTER_PORT="", NCCL_COMM_ID=address)
    cluster.wait_for_listener().close()
    cluster.rank(1, MASTER_ADDR="", MASTER_PORT="", NCCL_COMM_ID=address)
    cluster.joined()


def test_another_programs_port_is_passed_over_and_sent_nothing(cluster):
    cluster.sockets[1].listen()
    cluster.rank(0)
    cluster.rank(1)
    cluster.joined()
    with cluster.sockets[1].accept()[0] as visitor:
        assert visitor.recv(1) == b""


def test_callers_that_are_no_ranks_hold_nothing_up(cluster):
    cluster.rank(0)
    with contextlib.ExitStack() as callers:
        for said in b"", b"GET / HTTP/1.1\r\n\r\n", b"[7, null]\n", b"[1, ", b"x" * 5000:
            callers.enter_context(cluster.wait_for_listener()).sendall(said)
        cluster.rank(1)
        cluster.joined()


@pytest.mark.parametrize(
    ("visible", "cards", "shared"), [(["4", "5"], [4, 5], False), (["4", "4"], [4, 4], True), (["4,5", "5,4"], [4, 4], True)]
)
def test_cards_are_told_apart_by_uuid(cluster, visible, cards, shared):
    first, _ = (cluster.rank(rank, LOCAL_WORLD_SIZE=2, CUDA_VISIBLE_DEVICES=own) for rank, own in enumerate(visible))
    ranks = cluster.joined()
    assert ranks["card"] == cards and ("2 ranks share 1 GPUs" in first.stderr.read()) == shared
    assert (ranks["host_id"], ranks["ib_disable"]) == ((["rank-0", "rank-1"], ["1", "1"]) if shared else (["", ""], ["", ""]))
    assert ranks["interface"] == ["lo", "lo"]


@pytest.mark.parametrize(("count", "cards", "host_ids"), [(2, [5, 4], ["", ""]), (3, [5, 4, 5], ["rank-0", "rank-1", "rank-2"])])
def test_the_flag_ranks_starts_a_process_for_each(cluster, count, cards, host_ids):
    command = [BUILD / "rillet", "info", MODEL, f"--ranks={count}", "--device=cuda:1"]
    cluster.start(command, CUDA_VISIBLE_DEVICES="4,5", NCCL_COMM_ID=f"127.0.0.1:{cluster.master_port}")
    ranks = cluster.joined(count)
    assert (ranks["card"], ranks["host_id"], ranks["interface"]) == (cards, host_ids, ["lo"] * count)


def test_a_missing_rank_is_named_on_those_that_came(cluster):
    second = cluster.rank(1, count=4)
    for process in cluster.rank(0, count=4, timeout=3), second:
        assert f"rank 0 at 127.0.0.1, port {cluster.master_port + 1}, within 3 s (`ranks_timeout`): [2, 3]" in failure(process)


def test_a_missing_rank_0_is_named_with_what_was_there(cluster):
    assert "Connection refused" in failure(cluster.rank(1, timeout=0.1))
    cluster.processes.pop().communicate()
    cluster.rank(0, job="b")
    cluster.wait_for_listener().close()
    said = failure(cluster.rank(1, timeout=0.1))
    assert "rank 1 did not find rank 0 of the job `a:" in said and "it is another job's" in said


def test_a_rank_0_that_ends_is_an_error_at_once(cluster):
    cluster.sockets[1].listen()
    second = cluster.rank(1, timeout=600)
    with cluster.sockets[1].accept()[0] as caller:
        caller.sendall(f'rillet job ["a:{cluster.master_port + 1}",2,"cards"]\n'.encode())
        assert caller.recv(100).startswith(b'[1,"GPU-')
    assert "rank 0 ended before every rank had come" in failure(second)


def test_rank_0_hands_out_why_it_has_no_id(cluster):
    first, second = cluster.rank(0, STAND_IN_FAILS=1), cluster.rank(1)
    assert "error: NCCL: no interface" in failure(first) and "rank 0 stopped: NCCL: no interface" in failure(second)


@pytest.mark.parametrize("twice", [0, 1])
def test_jobs_that_cannot_be_told_apart_are_refused(cluster, twice):
    cluster.rank(0, count=3, TORCHELASTIC_RUN_ID="")
    cluster.wait_for_listener().close()
    for _ in range(1 + twice):
        cluster.rank(twice, count=3, TORCHELASTIC_RUN_ID="")
    for process in cluster.processes:
        said = failure(process)
        assert f"two processes are rank {twice}" in said and "its own MASTER_PORT" in said
