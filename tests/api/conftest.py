import pytest

import packcall


@pytest.fixture(scope="module")
def on():
    with packcall.Board().open() as session:
        yield session


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
