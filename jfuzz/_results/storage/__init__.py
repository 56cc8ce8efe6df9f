"""Campaigns on disk. docs/saving.md describes the files."""

from jfuzz._results.storage.store import Store, load, load_checkpoint, load_identity, require_vacant

__all__ = ["Store", "load", "load_checkpoint", "load_identity", "require_vacant"]
