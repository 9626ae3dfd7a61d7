"""What `predict`, `evaluate`, `adapt` and `export` share: opening the bundle, and leaving it alone."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedwin.configs.command_schema import BundleKeys, RunningKeys
from fedwin.errors import UserError, os_errors
from fedwin.files import make_folder
from fedwin.store.bundle.predictor import Bundle


def open_bundle(config: BundleKeys) -> Bundle:
    folder, targets, args = str(config.bundle), config.plug_ins("_target_"), config.plug_ins("args")
    if not isinstance(config, RunningKeys):
        return Bundle(folder, getattr(config, "device", "cpu"), targets, args=args)
    return Bundle(folder, config.device, targets, args=args, site_state=config.site_state, site=config.site)


def output_path(out: str, bundle: Bundle) -> Path:
    """`out`, with links followed, if it lies outside the bundle."""
    path = Path(os.path.realpath(os.path.expanduser(out)))  # noqa: PTH111  (Path.expanduser raises on "~name")
    if path.is_relative_to(bundle.folder.resolve()):
        raise UserError(f"out={out} is inside the bundle, which is never changed. Name another place.")
    return path


@contextmanager
def new_folder(out: str, bundle: Bundle) -> Iterator[Path]:
    """A folder to fill. Its files move to `out` once they are all there, in order of name."""
    path = output_path(out, bundle)
    with os_errors(f"Cannot write to {out}"):
        is_new = not path.exists()
        if not is_new and (not path.is_dir() or any(entry.suffix != ".partial" for entry in path.iterdir())):
            raise UserError(f"out={out} is not an empty folder, and nothing is overwritten. Name a new one.")
        make_folder(path)
        partial = Path(tempfile.mkdtemp(".partial", ".", path))
    try:
        yield partial
        if any(entry.suffix != ".partial" for entry in path.iterdir()):
            raise UserError(f"Another process has written to out={out} meanwhile. Name a new folder.")
        for entry in sorted(partial.iterdir()):
            entry.rename(path / entry.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it goes only if it is still empty
                path.rmdir()
