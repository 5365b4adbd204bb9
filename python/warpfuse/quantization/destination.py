"""The output folder, which holds either what it held before or the whole new model."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from warpfuse.errors import Error


class Destination:
    """Refuses at once a place that cannot take a model."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.path = path
        self._overwrite = overwrite
        with self._explained():
            self._place = _real(path)  # a link stays, and its target is replaced
            self._check_replaceable()
            # On the same file system, so that the finished folder can be moved into place.
            self._nearby = next(folder for folder in self._place.parents if folder.exists())
            self._make_workspace().rmdir()

    def protect(self, inputs: Iterable[Path]) -> None:
        for path in inputs:
            if self._holds(path):
                raise Error(f"writing {self.path} would destroy {path}; choose another folder")

    @contextmanager
    def draft(self, size: int) -> Iterator[Path]:
        """A hidden folder for about `size` bytes. It moves into place if the block succeeds."""
        with self._explained():
            if (free := shutil.disk_usage(self._nearby).free) < size:
                raise Error(
                    f"{self.path} needs {size / 1e6:.1f} MB, but its disk has {free / 1e6:.1f} MB "
                    "free; make room, or choose another folder"
                )
            workspace = self._make_workspace()
            new, old = workspace / "new", workspace / "old"
            try:
                new.mkdir()
                yield new
                self._move_into_place(new, old)
            finally:
                if old.exists() and new.exists():  # stopped between the two moves
                    old.rename(self._place)
                shutil.rmtree(workspace, ignore_errors=True)

    def _make_workspace(self) -> Path:
        return Path(tempfile.mkdtemp(prefix=".warpfuse-unfinished-", dir=self._nearby))

    def _move_into_place(self, new: Path, old: Path) -> None:
        for path in [*new.rglob("*"), new]:
            _flush(path)
        self._check_replaceable()  # again, since hours may have passed
        self._place.parent.mkdir(parents=True, exist_ok=True)
        if self._place.exists():
            shutil.copymode(self._place, new)
            self._place.rename(old)
        new.rename(self._place)

    def _check_replaceable(self) -> None:
        place = self._place
        if not os.path.lexists(place):
            return
        if not place.is_dir():
            raise Error(f"{self.path} is not a folder; choose another name")
        if os.path.ismount(place) or self._holds(Path.cwd()):
            raise Error(
                f"{self.path} is a mount point or holds the current folder, so it cannot be "
                "replaced; choose a new folder, which may be inside it"
            )
        if any(place.iterdir()):
            if not ((place / "config.json").is_file() and any(place.glob("*.safetensors"))):
                raise Error(f"{self.path} holds files that are not a model; choose another folder")
            if not self._overwrite:
                raise Error(
                    f"{self.path} holds a model already; choose another folder, or replace it "
                    "with overwrite=True (--overwrite)"
                )
        if not os.access(place, os.W_OK):
            raise Error(f"{self.path} is read-only; get access to it, or choose another folder")

    def _holds(self, path: Path) -> bool:
        """Whether the file, or the link to it, is the destination or lies within it."""
        ends = (_real(path), _real(path.parent))
        folders = (folder for end in ends for folder in (end, *end.parents) if folder.exists())
        return self._place.exists() and any(map(self._place.samefile, folders))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(
                f"cannot write {self.path} ({error.strerror or error}); make room or get access "
                "there, or choose another folder"
            ) from error


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
