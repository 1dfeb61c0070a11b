"""Safetensors files, kept in the database in chunks so that replicas need no shared disk."""

from collections.abc import Iterator
from functools import partial
from typing import IO

from safetensors import SafetensorError, safe_open
from sqlalchemy import select, update

from api.settings import MIB
from api.store.database import Database, Now
from api.store.tables import tensor_chunks, tensor_files
from planner.errors import InvalidInputError

CHUNK_BYTES = 4 * MIB
MAX_HEADER_BYTES = 16 * MIB


class TensorStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, file_id: str, file: IO[bytes], size_bytes: int) -> None:
        """The id is the content's hash, so a repeated or interrupted upload only fills in what is missing."""
        _check_format(file)
        if self.touch(file_id):
            return
        self._database.write(
            self._database.insert(tensor_files)
            .values(id=file_id, size_bytes=size_bytes, complete=False, used_at=Now())
            .on_conflict_do_update(index_elements=[tensor_files.c.id], set_={"used_at": Now()})
        )
        file.seek(0)
        # A transaction a chunk lets heartbeats in between.
        for position, data in enumerate(iter(partial(file.read, CHUNK_BYTES), b"")):
            statement = self._database.insert(tensor_chunks).values(file_id=file_id, position=position, data=data)
            self._database.write(statement.on_conflict_do_nothing())
        self._database.write(update(tensor_files).where(tensor_files.c.id == file_id).values(complete=True))

    def touch(self, file_id: str) -> int | None:
        """Restarts the file's retention period and returns its size in bytes, if it exists."""
        statement = update(tensor_files).where(tensor_files.c.id == file_id, tensor_files.c.complete)
        with self._database.transaction() as connection:
            sizes = connection.execute(statement.values(used_at=Now()).returning(tensor_files.c.size_bytes))
            return sizes.scalar()

    def chunks(self, file_id: str, size_bytes: int) -> Iterator[bytes]:
        query = select(tensor_chunks.c.data).where(tensor_chunks.c.file_id == file_id)
        for position in range(-(-size_bytes // CHUNK_BYTES)):
            yield self._database.read(query.where(tensor_chunks.c.position == position))[0].data


def _check_format(file: IO[bytes]) -> None:
    advice = "Write it with `safetensors.torch.save_file`, and send it with `curl --data-binary @FILE`."
    file.seek(0)
    if int.from_bytes(file.read(8), "little") > MAX_HEADER_BYTES:
        raise InvalidInputError(
            f"The body is not a safetensors file with a header of at most {MAX_HEADER_BYTES // MIB} MiB. {advice}"
        )
    try:
        # The file has no name, so that a crash leaves nothing behind.
        with safe_open(f"/dev/fd/{file.fileno()}", framework="numpy"):
            pass
    except SafetensorError as error:
        raise InvalidInputError(f"The body is not a safetensors file ({str(error)[:300]}). {advice}") from None
