import os

import pytest

from planner.errors import InvalidInputError
from planner.files import replacing, write_atomically


def test_a_failure_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_link_stays_a_link(tmp_path):
    (link := tmp_path / "latest").symlink_to("weights")
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert (tmp_path / "weights").read_bytes() == b"new"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert reader.read() == b"new"


@pytest.mark.parametrize("name", ["file/below", "loop", "."])
def test_a_place_that_takes_no_file_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop/below")
    with pytest.raises(InvalidInputError, match="Cannot write"):
        write_atomically(tmp_path / name, b"new")
