"""A large model is mapped and not read, and is still the model that was hashed."""

import hashlib
import io
import pickle
import tempfile
import zipfile

import numpy as np
import pytest

import packcall
from modelgen import tiny
from packcall._model import ModelFile
from packcall.ffi._mapped import MappedBytes


@pytest.fixture
def path(tmp_path):
    archive = io.BytesIO(tiny.affine() + bytes(9 << 20))
    with zipfile.ZipFile(archive, "a") as files:
        files.writestr("labels.txt", "a\nb\nc\nd\n")
    (path := tmp_path / "large.tflite").write_bytes(archive.getvalue())
    return path


def test_it_is_described_as_its_bytes_are(path):
    mapped, read = packcall.inspect(path), packcall.inspect(path.read_bytes())
    assert mapped.model.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert [each.count for each in mapped.labels] == [4]
    assert {**mapped.to_dict(), "model": None} == {**read.to_dict(), "model": None}


@pytest.mark.parametrize("engine", ["native", "interpreter"])
def test_it_outlives_its_file(path, engine):
    content, source = path.read_bytes(), ModelFile(path).source
    path.write_bytes(b"")
    assert type(source.content) is MappedBytes
    assert pickle.loads(pickle.dumps(source)).content == content
    with packcall.rpc.local_session() as session:
        for dev in packcall.cpu(0), session.cpu(0):
            model = packcall.runtime.load(source, dev, engine=engine)
            assert model(np.ones((1, 4), "float32"))[0].tolist() == [[3] * 4]


def test_it_is_read_if_there_is_nowhere_to_copy_it(path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "missing"))
    assert ModelFile(path).source.content == path.read_bytes()
