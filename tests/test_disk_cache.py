import os
import stat

import jax
import numpy as np
import platformdirs
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jfuzz._core import disk_cache

pytestmark = pytest.mark.skipif(os.name != "posix", reason="checks POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "cache" / "jfuzz"
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_, **__: folder)
    return folder


@pytest.fixture
def set_for_jax():
    before = {}

    def update(name, value):
        before.setdefault(name, jax.config.values[name])
        jax.config.update(name, value)
        compilation_cache.reset_cache()

    update("jax_compilation_cache_dir", None)
    update("jax_enable_compilation_cache", True)
    yield update
    for name, value in before.items():
        update(name, value)


def compile_something(factor=3):
    assert jax.jit(lambda x: x * factor)(np.float32(2)) == 2 * factor


def entries_after_compiling(folder):
    settings = dict(jax.config.values)
    compile_something(4)  # JAX's own small programs are then compiled.
    with disk_cache.turned_on():
        compile_something()
    compile_something(5)
    assert jax.config.values == settings
    return len([*folder.glob("*-cache")])


def test_a_quick_compilation_is_kept_privately_and_only_inside_the_block(folder, set_for_jax):
    assert entries_after_compiling(folder) == 1
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 50])
def test_a_cut_entry_is_replaced(size, folder, set_for_jax):
    entries_after_compiling(folder)
    (entry,), (time_of_use,) = folder.glob("*-cache"), folder.glob("*-atime")
    os.truncate(entry, size)
    time_of_use.unlink()
    with disk_cache.turned_on():
        compile_something(6)
        compile_something()
    assert entry.stat().st_size > 50


def test_the_size_is_bounded(folder, set_for_jax, monkeypatch):
    entries_after_compiling(folder)
    (entry,) = folder.glob("*-cache")
    monkeypatch.setattr(disk_cache, "MOST_BYTES", int(2.5 * entry.stat().st_size))
    with disk_cache.turned_on():
        for factor in range(6, 10):
            compile_something(factor)
    assert len([*folder.glob("*-cache")]) == 2


def test_the_users_own_settings_win(folder, set_for_jax, tmp_path):
    set_for_jax("jax_enable_compilation_cache", False)
    assert entries_after_compiling(folder) == 0
    set_for_jax("jax_enable_compilation_cache", True)
    set_for_jax("jax_compilation_cache_dir", str(tmp_path / "own"))
    assert entries_after_compiling(tmp_path / "own") >= 1
    assert not folder.exists()


@pytest.mark.parametrize("fault", ["can write", "can replace", "another user"])
def test_a_folder_open_to_others_is_not_used(fault, folder, set_for_jax, monkeypatch, capsys):
    folder.mkdir(0o700, parents=True)
    if fault == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        (folder if fault == "can write" else folder.parent).chmod(0o777)
    assert entries_after_compiling(folder) == 0
    assert fault in capsys.readouterr().err


def test_a_folder_that_cannot_be_made_is_no_error(folder, set_for_jax, capsys):
    folder.parent.write_text("a file")
    assert entries_after_compiling(folder) == 0
    assert capsys.readouterr().err == ""
