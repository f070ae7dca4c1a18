"""A real Dask cluster on loopback, with one worker of two threads."""

import contextlib
import subprocess
import sys

_CLUSTER = """
import sys, distributed
options = dict(host="127.0.0.1", dashboard_address=None, scheduler_port=0, local_directory=".")
options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
    print(cluster.scheduler_address, flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def cluster(folder):
    """Give the scheduler's address. The cluster works in `folder`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _CLUSTER], cwd=folder, **pipes) as process:
        yield process.stdout.readline().strip()
