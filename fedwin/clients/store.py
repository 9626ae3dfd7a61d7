"""Where a client keeps its private files: a folder, or `Context.state` where no disk is its own."""

import io
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar, cast

from filelock import FileLock
from flwr.app import ConfigRecord, Context

from fedwin.clients.setup import Setup
from fedwin.errors import UserError
from fedwin.files import (
    append_line,
    check_format,
    make_folder,
    open_regular,
    read_small,
    read_tensor_file,
    write_atomically,
)

T = TypeVar("T")

STATE_KEY = "files"
MOST_BYTES = 2**30  # of a file without tensors, such as the scores of every image


class Store(Protocol):
    """Names are relative, with forward slashes. A file that is absent reads as None, and opens as empty."""

    def names(self, folder: str) -> list[str]: ...
    def read(self, name: str) -> bytes | None: ...
    def open(self, name: str) -> BinaryIO: ...
    def write(self, name: str, content: bytes) -> None: ...
    def append(self, name: str, content: bytes) -> None: ...
    def delete(self, name: str) -> None: ...
    def locked(self) -> AbstractContextManager[object]: ...


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        make_folder(root)

    def names(self, folder: str) -> list[str]:
        found = (path for path in (self.root / folder).rglob("[!.]*") if path.is_file())
        return sorted(path.relative_to(self.root).as_posix() for path in found)

    def read(self, name: str) -> bytes | None:
        path = self.root / name
        if not path.exists():
            return None
        return read_tensor_file(path) if path.suffix == ".safetensors" else read_small(path, MOST_BYTES)

    def open(self, name: str) -> BinaryIO:
        path = self.root / name
        return open_regular(path) if path.exists() else io.BytesIO()

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.root / name, content)

    def append(self, name: str, content: bytes) -> None:
        append_line(self.root / name, content)

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def locked(self) -> AbstractContextManager[object]:
        """Keep others who ask for this out of the folder meanwhile, in whichever process."""
        return FileLock(self.root / ".answering.lock", mode=0o600)


class ContextStore:
    def __init__(self, context: Context) -> None:
        self.files = context.state.config_records.setdefault(STATE_KEY, ConfigRecord())

    def names(self, folder: str) -> list[str]:
        return sorted(name for name in self.files if not folder or name.startswith(f"{folder}/"))

    def read(self, name: str) -> bytes | None:
        return cast(bytes | None, self.files.get(name))

    def open(self, name: str) -> BinaryIO:
        return io.BytesIO(self.read(name) or b"")

    def write(self, name: str, content: bytes) -> None:
        self.files[name] = content

    def append(self, name: str, content: bytes) -> None:
        earlier = self.read(name) or b""
        self.files[name] = earlier + b"\n" * (earlier[-1:] not in (b"", b"\n")) + content

    def delete(self, name: str) -> None:
        self.files.pop(name, None)

    def locked(self) -> AbstractContextManager[object]:
        return nullcontext()


def read_record(store: Store, name: str, supported: int, build: Callable[[Any], T]) -> T | None:
    """What `build` makes of a JSON file that the site wrote, or None if there is none yet."""
    if (content := store.read(name)) is None:
        return None
    try:
        values = json.loads(content)
        check_format(values["format"], supported, name)
        return build(values)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, ArithmeticError) as error:
        raise UserError(f"The site's {name} is damaged. Put back its latest copy.") from error


def open_store(context: Context) -> Store:
    folder = Setup.of(context).folder
    return ContextStore(context) if folder is None else FolderStore(Path(folder))
