"""Saving on a full disk, or in a process that is killed."""

import pytest
import torch

from ppmn_fast.files import replacing, save_tensors
from tests.checks import python


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    script = "import os, sys; from ppmn_fast.files import replacing\n"
    script += "with replacing(sys.argv[1]) as new: new.write_text('half'); os._exit(9)"
    assert python("-c", script, tmp_path / "file").returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    with replacing(tmp_path / "first") as first, replacing(tmp_path / "second") as second:
        first.write_text("its writer is alive")
        second.touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


def test_a_full_disk_is_one_error_and_keeps_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "model").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="model could not be written"):
            save_tensors(path, "model", 1, {"weight": torch.zeros(1 << 20)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
