"""The lock that keeps a second writer out of a campaign, and that no killed run leaves for good."""

from __future__ import annotations

import errno
import pathlib

import filelock

LOCK = ".jfuzz.lock"
_LEASE = f"{LOCK}.lease"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
LEASE_SECONDS = 15.0  # Its holder renews it three times as often, so a slow mount has some slack.


def acquire(directory: pathlib.Path) -> filelock.BaseFileLock:
    """Raises `filelock.Timeout` while another writer is alive."""
    # The system drops this lock when its process dies.
    lock = filelock.FileLock(directory / LOCK, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _lease(directory / _LEASE)
    return lock


def _lease(file: pathlib.Path) -> filelock.BaseFileLock:
    """Taken over at once from a dead process on this host, and else once it isn't renewed."""
    lease = filelock.SoftFileLease(file, lease_duration=LEASE_SECONDS, thread_local=False)
    try:
        lease.acquire(timeout=1.25 * LEASE_SECONDS)
    except filelock.Timeout:
        if file.exists() and file.stat().st_size:
            raise
        # It expired just now, or its writer was killed before it could sign, which never expires.
        file.unlink(missing_ok=True)
        lease.acquire(blocking=False)
    return lease


def require_held(lock: filelock.BaseFileLock) -> None:
    """A run that was suspended may have lost its lease to another."""
    if isinstance(lock, filelock.SoftFileLease) and lock.compromise:
        raise OSError(errno.ENOLCK, "This run has lost its lock on the directory")
