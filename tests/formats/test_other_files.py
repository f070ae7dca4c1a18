"""A file that is no model is named for what it is."""

import io
import zipfile

import pytest

from packcall import ModelError, runtime

pytestmark = pytest.mark.one_binding


def zipped(name, content=b"x"):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (zipped("model/data.pkl"), "PyTorch file .*torch.onnx.export"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch file"),
        (b"\x1c\0\0\0ET12eh00", "ExecuTorch"),
        (b"\x89HDF\r\n\x1a\n", "Keras model .*TFLiteConverter"),
        (zipped("metadata.json", b'{"keras_version": "3"}'), r"Keras model \(.keras"),
        (zipped("m.tflite"), "zip archive. Unpack"),
        (b"\x08\x01\x12\xa0\x9c\x01\x0a\x00", "SavedModel"),
        (b'\x40\0\0\0\0\0\0\0{"w":', "safetensors"),
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS pointer, not a model. Run `git lfs pull`",
        ),
        (b"\n\n\n\n<!DOCTYPE html>\n<html", "HTML page.*raw link"),
        (b"", "is empty"),
        (b"hello", "is not a TFLite model, an ONNX model or a TVM library"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_named_by_its_content(tmp_path, content, words):
    (path := tmp_path / "model.onnx").write_bytes(content)
    for source in path, content:
        for use in runtime.inspect, runtime.load:
            with pytest.raises(ModelError, match=words):
                use(source)
