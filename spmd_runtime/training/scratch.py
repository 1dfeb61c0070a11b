"""Temporary folders that may hold whole models. One whose process was killed is removed by the next process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "shardwright-scratch-"
_LOCK = ".in-use"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Only this user can enter it."""
    remove_abandoned_folders()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, (Path(name) / f"{_LOCK}.new").open("w") as lock:
        # The system drops the lock however this process ends. It gets its name only once it is held.
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(lock.name, Path(name) / _LOCK)
        yield Path(name)


def remove_abandoned_folders() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / _LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
