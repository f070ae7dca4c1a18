"""A lab is upgraded a machine at a time, so its tracker, boards and clients may all differ."""

import pytest

from support.lab import Lab

pytestmark = [pytest.mark.slow, pytest.mark.one_binding, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def credentials(old, tmp_path_factory):
    path = tmp_path_factory.mktemp("credentials") / "lab.pem"
    old.cli("keygen", path)
    return path


@pytest.fixture(scope="module", params=["old", "new"], ids="{}-tracker".format)
def lab(request, versions, credentials, tmp_path_factory):
    """It has a board of each version, whose name and key are "old" or "new"."""
    folder, python = tmp_path_factory.mktemp("lab"), versions[request.param].python
    with Lab(folder, credentials=credentials, python=python) as running:
        for name, version in versions.items():
            running.add_board(name, name, python=version.python)
        yield running
    for log in running.log(), *(board.log() for board in running.boards.values()):
        assert "Traceback" not in log


@pytest.fixture(params=["old", "new"], ids="{}-client".format)
def client(request, versions):
    return versions[request.param]


@pytest.fixture
def access(lab, credentials):
    lab.await_free("old", "new")
    return f"--tracker={lab.address}", f"--credentials={credentials}"


def test_boards(client, access):
    boards = client.json("boards", *access)["boards"]
    assert sorted((each["name"], each["state"]) for each in boards) == [
        ("new", "free"),
        ("old", "free"),
    ]
    assert all(each["facts"]["engines"] and each["facts"]["cores"] for each in boards)


def test_a_sweep_reaches_each_board(client, access):
    places = "--on=old", "--on=new", "--each-board"
    done = client.json("sweep", "affine.tflite", "--runs=2", *places, *access)
    assert sorted(row["board"]["name"] for row in done["results"]) == ["new", "old"]


def test_an_unknown_key_is_told_the_known_ones(client, access):
    refusal = client.cli("bench", "affine.tflite", "--on=typo", *access, status=1).stderr
    assert all(key in refusal for key in ("typo", "old", "new"))


@pytest.mark.parametrize("key", ["old", "new"], ids="{}-board".format)
def test_the_queue_and_the_runner(client, lab, credentials, key, testing_library):
    assert client.program("lab.py", lab.port, credentials, key, testing_library) == f"{key}\n"
