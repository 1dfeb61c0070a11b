import os
import subprocess
import sys
import tempfile

from spmd_runtime.training.scratch import scratch_folder

KILLED = """
import os, signal
from spmd_runtime.training.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "weights").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_process_s_folder_goes_and_all_others_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (users := tmp_path / "shardwright-scratch-of-the-user").mkdir()
    with scratch_folder() as in_use:
        subprocess.run([sys.executable, "-c", KILLED], env=os.environ | {"TMPDIR": str(tmp_path)})
        assert len(list(tmp_path.glob("*/weights"))) == 1
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {users, in_use, new}
    assert list(tmp_path.iterdir()) == [users]
