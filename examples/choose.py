"""Choose between a float model and its quantised twin, as the README does in the shell.

python choose.py float.tflite int8.tflite cat.jpg [HOST:PORT]
"""

import sys

import packcall


def main(reference: str, candidate: str, picture: str, on: str = "") -> None:
    board = packcall.Board(on or None)
    print(packcall.inspect(candidate), end="\n\n")
    with board.open() as remote:
        print(packcall.run(candidate, picture, on=remote), end="\n\n")
        agreement = packcall.compare_outputs(reference, candidate, picture, on=remote, min_top1=1)
    rows = packcall.sweep([reference, candidate], on=board, threads=[1, 2], results="runs.jsonl")
    print(rows, agreement, sep="\n\n", end="\n\n")

    timed = [row for row in rows if isinstance(row, packcall.results.Benchmark)]
    fit = [row for row in timed if agreement or row.model == agreement.a.model]
    best = min(fit, key=lambda row: row.latency_ms.median)
    print(f"Use {best.model.name} with --threads {best.threads}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
