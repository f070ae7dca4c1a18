import sys

import pytest

from packcall.rpc._client._ssh import INSTALL_DIR
from packcall.runtime._doctor._finding import for_this_install


@pytest.mark.parametrize(
    ("pip", "options"),
    [
        ("install --force-reinstall ai-edge-litert", " --with ai-edge-litert"),
        ("install tflite-runtime 'numpy<2'", " --with tflite-runtime --with 'numpy<2'"),
        ("uninstall pycoral", ""),
        ("uninstall ai-edge-litert && pip install other", " --with other"),
    ],
)
def test_a_deployed_release_is_not_told_to_run_pip(monkeypatch, tmp_path, pip, options):
    remedy = f"Run `pip {pip}`."
    assert for_this_install(remedy) == remedy
    monkeypatch.setattr(sys, "prefix", str(tmp_path / INSTALL_DIR / "releases" / "0.1.0-abc"))
    assert for_this_install(remedy) == f"Run `packcall deploy USER@HOST --force{options}`."
