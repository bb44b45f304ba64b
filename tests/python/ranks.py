"""Running a script once for each rank of a job, on loopback."""

import os
import subprocess
import sys


def run_ranks(script, count, *arguments):
    """Each process gets its rank, the count, and then the arguments."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONFAULTHANDLER": "1",  # a rank that aborts says where
    }
    lines = [[sys.executable, script, str(rank), str(count), *arguments] for rank in range(count)]
    ranks = [subprocess.Popen(line, env=environment) for line in lines]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
