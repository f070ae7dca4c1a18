"""Queue for a board, and run a batch on it: lab.py PORT CREDENTIALS KEY LIBRARY."""

import sys

from packcall import rpc

port, credentials, key, library = sys.argv[1:]
lab = rpc.connect_tracker("127.0.0.1", int(port), credentials=credentials)
heard = []

with lab.request(key, timeout=60) as first:

    def give_way(status):
        if status.holdings:
            heard.append((status.place, status.holdings[0].board, len(lab.summary().waiters)))
            first.close()

    with lab.request(key, priority=2, timeout=60, on_wait=give_way) as second:
        assert heard[0] == (1, second.board_name, 1), heard
        assert second.get_function("board.echo")("hello") == "hello"

with rpc.Runner(key, lab, wait_timeout=60) as runner:
    model, function, missing = runner.submit_all(
        [
            rpc.ModelJob("affine.tflite", ["x.npy"], threads=2, runs=3, profile=True),
            rpc.LibraryJob(library, "add", [1, 2], repeat=4),
            rpc.LibraryJob(library, "no_such_function"),
        ]
    )
assert (len(model.result().timings.results), model.result().document["threads"]) == (3, 2)
assert (len(function.result().timings.results), function.result().attempts) == (4, 1)
assert function.result().conditions["cores"] > 0
assert "no_such_function" in str(missing.exception())
print(model.result().board)
