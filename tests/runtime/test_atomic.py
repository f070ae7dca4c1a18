"""A file is written whole or not at all, and an error names the file that it is about."""

import pytest

from packcall.runtime._atomic import replacing


def test_an_error_about_another_file_keeps_its_name(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(FileNotFoundError) as caught, replacing(path) as draft:
        draft.write_text((tmp_path / "photo.jpg").read_text())
    assert caught.value.filename == str(tmp_path / "photo.jpg")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_an_error_about_the_draft_names_the_file(tmp_path):
    for path in tmp_path / "never written", tmp_path / "no folder" / "out.csv":
        with pytest.raises(FileNotFoundError) as caught, replacing(path):
            pass
        assert caught.value.filename == str(path)
