"""A bundle that came as a zip file. Its own files are copied out under fixed names, and nothing else is."""

import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from fedwin.data.listing import some
from fedwin.errors import UserError, os_errors
from fedwin.files import SMALL, owner_only
from fedwin.store.bundle.files import CARD, DESCRIPTION, WEIGHTS
from fedwin.store.bundle.metadata import REMEDY

MOST_BYTES = {DESCRIPTION: SMALL, CARD: SMALL, WEIGHTS: 2**33}
MOST_GROWTH = 20  # times the zip file's size: real weights hardly compress

_BY_HAND = "Unpack it yourself, and give the folder"
_ENCRYPTED = 1  # among a member's flags


@contextmanager
def unpacked(source: Path, owner: object) -> Iterator[Path]:
    """Yield the bundle's folder: `source` itself or, for a zip file, a private copy that goes with `owner`.

    A `UserError` from the block names the zip file in the place of the copy.
    """
    if not source.is_file():
        yield source
        return
    with os_errors(f"Cannot unpack {source}"):
        folder = Path(tempfile.mkdtemp(prefix="fedwin-bundle-"))
    remove = weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    try:
        _unpack(source, folder)
        yield folder
    except UserError as error:
        remove()
        raise UserError(str(error).replace(str(folder), str(source))) from error


def _unpack(source: Path, folder: Path) -> None:
    try:
        with os_errors(f"Cannot unpack {source}"), zipfile.ZipFile(source) as archive:
            for name, member in _members(archive, source).items():
                _check(name, member, source)
                with archive.open(member) as packed, open(folder / name, "xb", opener=owner_only) as file:
                    shutil.copyfileobj(packed, file)  # zipfile stops at the size that was checked
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise UserError(
            f"{source} is not a bundle: it is no zip file, or a damaged one. Give the folder `model` of a "
            "run, or a zip file of it."
        ) from error


def _members(archive: zipfile.ZipFile, source: Path) -> dict[str, zipfile.ZipInfo]:
    """Find the files of the topmost bundle, at any depth. Some Windows programs write backslashes."""
    members = {PurePosixPath(one.filename.replace("\\", "/")): one for one in archive.infolist()}
    folders = [path.parent for path in members if path.name == DESCRIPTION]
    if not folders:
        raise UserError(f"{source} is not a bundle: it holds no {DESCRIPTION}. Zip the folder `model`.")
    depth = min(len(folder.parts) for folder in folders)
    folder, *others = (folder for folder in folders if len(folder.parts) == depth)
    if others:
        names = some(f"{str(one)!r:.80}" for one in (folder, *others))
        raise UserError(f"{source} holds several bundles: {names}. {_BY_HAND} of one.")
    if folder / WEIGHTS not in members:
        raise UserError(f"{source} has no {WEIGHTS} beside its {DESCRIPTION}. {REMEDY}.")
    return {name: members[folder / name] for name in MOST_BYTES if folder / name in members}


def _check(name: str, member: zipfile.ZipInfo, source: Path) -> None:
    if member.flag_bits & _ENCRYPTED:
        raise UserError(f"{source} has a password. {_BY_HAND}.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without bound
        raise UserError(f"{source} is not compressed in the usual way, by Deflate. {_BY_HAND}.")
    if member.file_size > min(MOST_BYTES[name], max(SMALL, MOST_GROWTH * source.stat().st_size)):
        raise UserError(
            f"{source} is refused: its {name} would unpack to {member.file_size / 2**20:,.0f} MB. Ask the "
            "sender for the bundle's folder."
        )
