"""Mending and removing an episode's folders, whatever its processes have made of them.

Invariant: removal never follows a symbolic link and never enters a mounted file system.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path


def make_usable(workdir: Path) -> None:
    """An agent may have deleted, replaced or locked its folder, and must be scored and torn down all the same."""
    for folder in (workdir.parent, workdir):
        if not folder.is_dir():
            folder.unlink(missing_ok=True)
            folder.mkdir(stat.S_IRWXU)
        elif not os.access(folder, os.X_OK) and not folder.is_symlink():
            folder.chmod(stat.S_IRWXU)


def remove(root: Path) -> None:
    """Removes all that it can.

    Each subfolder is first moved up into `root`. So depth costs no recursion, open files or length of path, which is
    where `shutil.rmtree` fails. A mount point cannot be moved, and so is never entered.
    """
    if root.is_symlink() or not root.is_dir():
        with suppress(OSError):
            root.unlink()
        return
    pending = [root]
    while pending:
        folder = pending.pop()
        with suppress(OSError):
            _unlock(folder)
            for path in list(folder.iterdir()):
                with suppress(OSError):
                    if stat.S_ISDIR(path.lstat().st_mode):
                        _unlock(path)
                        pending.append(path.rename(root / os.urandom(8).hex()))
                    else:
                        path.unlink()
            folder.rmdir()
    with suppress(OSError):
        root.rmdir()


def _unlock(folder: Path) -> None:
    """Go's module cache, for one, makes its folders read-only."""
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        folder.chmod(stat.S_IRWXU)
