"""Write a pickle of each kind, or load one and use it.

pickles.py write PORT, with the port of a tracker that has a board with the key "coral"
pickles.py read NAME
"""

import dataclasses
import pickle
import sys
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np

import packcall
from packcall import rpc
from packcall.runtime import tflite

X = np.float32([[1, 2, 3, 4]])


class Recorder(Executor):
    """Keeps the pickle that would go to a worker elsewhere, and runs the job here."""

    def submit(self, function, /, *args, **options):
        self.task = pickle.dumps((function, args, options))
        future = Future()
        future.set_result(function(*args, **options))
        return future


def errors():
    kinds = [getattr(module, name) for module in (packcall, rpc) for name in module.__all__]
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Exception)]


def samples(port):
    lab = rpc.connect_tracker("127.0.0.1", port)
    yield "tracker_session", lab
    with lab.request("coral", timeout=60) as remote:
        yield "summary", lab.summary()
        statuses = []

        def hear(status):
            if status.holdings:
                statuses.append(status)
                remote.close()

        lab.request("coral", timeout=60, on_wait=hear).close()
    yield "queue_status", statuses[0]

    job = rpc.ModelJob("affine.tflite", {"x": "x.npy"}, 2, shapes={"x": (1, 4)}, runs=3)
    yield "jobs", [job, rpc.LibraryJob(b"\x7fELF", "scale", [((2, 3), "float32"), 2.0])]
    with rpc.Runner("coral", lab, executor=(recorder := Recorder())) as runner:
        yield "job_result", runner.submit(job).result()
    yield "task", recorder.task
    with rpc.Runner("coral", lab) as runner:
        yield "job_error", runner.submit(rpc.ModelJob("bad.tflite")).exception()
    yield "errors", [kind("it failed") for kind in errors()]
    yield "crash", rpc.WorkerCrashedError("it died", 11, "last words")

    model = tflite.create("affine.tflite", packcall.cpu(0))
    yield "outputs", model(X)
    model.set_input(0, X)
    yield "profile", model.profile(runs=2)
    yield "model_info", tflite.inspect("calculator.tflite")
    yield "placement", tflite.Placement("delegate", None, "x.so", "1", {}, {"NEG": 1}, {}, 2.5)
    yield "scalars", [packcall.cpu(0), packcall.DataType("int8"), packcall.Timings([1.0, 3.0])]


def check_tracker_session(lab):
    assert isinstance(lab, rpc.TrackerSession)
    with lab.request("coral", timeout=60) as remote:
        assert (lab.host, remote.board_name) == ("127.0.0.1", "a")


def check_summary(summary):
    assert [(each.name, each.key) for each in summary.boards] == [("a", "coral")]
    assert summary.boards[0].facts.cores > 0


def check_queue_status(status):
    assert isinstance(status, rpc.QueueStatus)
    assert (status.holdings[0].board, "a is held by" in str(status)) == ("a", True)


def check_jobs(jobs):
    assert jobs == [
        rpc.ModelJob("affine.tflite", {"x": "x.npy"}, 2, shapes={"x": (1, 4)}, runs=3),
        rpc.LibraryJob(b"\x7fELF", "scale", [((2, 3), "float32"), 2.0]),
    ]
    with rpc.Runner("coral", load("tracker_session")) as runner:
        check_job_result(runner.submit(jobs[0]).result())
        assert runner.submit(dataclasses.replace(jobs[0], threads=1)).result().board == "a"


def check_job_result(result):
    assert isinstance(result, rpc.JobResult)
    assert isinstance(result.timings, packcall.Timings)
    assert (result.board, len(result.timings.results), result.document["threads"]) == ("a", 3, 2)


def check_task(task):
    function, args, options = pickle.loads(task)
    check_job_result(function(*args, **options))


def check_job_error(error):
    assert (type(error), error.board, error.attempts) == (packcall.ModelError, None, 0)


def check_errors(loaded):
    assert len(loaded) == 12
    assert all(type(each) in errors() and each.args == ("it failed",) for each in loaded)


def check_crash(error):
    assert isinstance(error, rpc.WorkerCrashedError)
    assert (str(error), error.signal, error.stderr) == ("it died", 11, "last words")


def check_outputs(outputs):
    assert isinstance(outputs, tflite.Outputs)
    assert outputs["y"].tolist() == [[3, 5, 7, 9]]


def check_profile(profile):
    found = map(type, (profile, profile.operators[0], profile.types[0]))
    assert list(found) == [tflite.Profile, tflite.OperatorTime, tflite.TypeTime]
    assert profile.types[0].type in str(profile)


def check_model_info(info):
    today = tflite.inspect("calculator.tflite")
    assert type(info) is tflite.ModelInfo
    assert type(info.inputs[0]) is tflite.TensorInfo
    assert (info.inputs, info.signatures) == (today.inputs, today.signatures)
    assert info.operators == today.operators


def check_placement(placement):
    assert placement == tflite.Placement("delegate", None, "x.so", "1", {}, {"NEG": 1}, {}, 2.5)


def check_scalars(scalars):
    device, dtype, timings = scalars
    assert (device, dtype.itemsize, timings.mean) == (packcall.cpu(0), 1, 2.0)


def load(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())


if sys.argv[1] == "write":
    for name, sample in samples(int(sys.argv[2])):
        Path(f"{name}.pickle").write_bytes(pickle.dumps(sample))
else:
    globals()[f"check_{sys.argv[2]}"](load(sys.argv[2]))
    print("usable")
