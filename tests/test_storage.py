import collections
import dataclasses
import errno
import json
import os
import pathlib
import socket
import subprocess
import sys
import zipfile

import handmade
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz._results.storage import Store, load_checkpoint, load_identity, locking

VERSION_1 = pathlib.Path(__file__).parent / "data" / "campaign_v1"
Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    pixels: jax.Array  # Not in alphabetical order, which is a dict's.
    label: jax.Array
    split: str = dataclasses.field(default="train", metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Scores:
    def __init__(self, values):
        self.values = values

    def tree_flatten(self):
        return (self.values,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def saved(tmp_path, result, identity=None):
    Store.create(tmp_path / "run", result, identity).close()
    return tmp_path / "run"


def bits(tree):
    def describe(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return str(leaf.dtype), leaf.shape, data.tobytes()

    leaves, structure = jax.tree.flatten(tree)
    return structure, [describe(leaf) for leaf in leaves]


def assert_same(a, b):
    assert isinstance(a, jax.Array) == isinstance(b, jax.Array)
    if isinstance(a, jax.Array | np.ndarray):
        assert bits(a) == bits(b)
        return
    assert type(a) is type(b)
    if dataclasses.is_dataclass(a):
        for field in dataclasses.fields(a):
            assert_same(getattr(a, field.name), getattr(b, field.name))
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    else:
        assert a == b


@pytest.mark.parametrize("make", [handmade.full_result, handmade.result])
def test_every_field_comes_back(tmp_path, make):
    assert_same(jfuzz.load(saved(tmp_path, make())), make())


def test_a_campaign_of_format_version_1_still_loads():
    assert_same(jfuzz.load(VERSION_1), handmade.full_result())
    assert load_identity(VERSION_1) == {"function": "loss"}
    meta, arrays = load_checkpoint(VERSION_1)
    assert meta == {"step": 80}
    assert bits(arrays) == bits({"codes": np.array([1.5, -2], jnp.bfloat16)})


def test_dtypes_and_nan_bits_are_kept(tmp_path):
    odd_nans = np.array([0x7FC01234, 0xFFC00001, 0x7F800001, 0x80000000, 1], np.uint32)
    x = {
        "nans": jnp.asarray(odd_nans.view(np.float32)),
        "bfloat16": jnp.asarray(np.array([0x7FC1, 0x3F81], np.uint16).view(jnp.bfloat16)),
        "float8": jnp.array(0.5, jnp.float8_e4m3fn),
        "e5m2": jnp.array([0.5], jnp.float8_e5m2),
        "int4": jnp.array([-3, 7], jnp.int4),
        "float16": jnp.array([65504], jnp.float16),
        "big": jnp.array(2**32 - 1, jnp.uint32),
        "complex": jnp.array([1 + 2j]),
        "bool": jnp.array([True, False]),
        "empty": jnp.zeros((0, 3)),
        "key": jax.random.key(7),
        "rbg": jax.random.key(7, impl="rbg"),
    }
    path = saved(tmp_path, dataclasses.replace(handmade.result(), findings=[handmade.finding(x)]))
    assert bits(jfuzz.load(path).findings[0].input) == bits(x)


def test_float64_is_not_narrowed_where_64_bit_types_are_off(tmp_path):
    with jax.enable_x64(True):
        x = jnp.array([1 + 2.0**-40]), jnp.array(2**40 + 1)
        path = saved(tmp_path, handmade.result(handmade.finding(x)))
    loaded = jfuzz.load(path).findings[0].input
    assert (loaded[0].tolist(), loaded[1].tolist()) == ([1 + 2.0**-40], 2**40 + 1)


def test_built_in_containers_need_no_like(tmp_path):
    one, two = jnp.ones(2), jnp.arange(2)
    x = [{2: one, 10: two}, {("a", 1): one}, {b"k": two}, {"array": None, "": ()}, (one,)]
    result = handmade.result(handmade.finding(x, output=Pair(one, two)))
    (finding,) = jfuzz.load(saved(tmp_path, result)).findings
    assert bits(finding.input) == bits(x)
    assert bits(finding.output.right) == bits(two)


def test_custom_nodes_are_readable_without_like_and_restored_with_it(tmp_path):
    x = {"batch": Batch(jnp.array([0.5, 0.25]), jnp.array(3), "test")}
    y = Pair(Scores(jnp.array([9.0])), jnp.array(1))
    path = saved(tmp_path, handmade.result(handmade.finding(x, output=y)))

    (plain,) = jfuzz.load(path).findings
    assert bits(plain.input) == bits(
        {"batch": {"pixels": x["batch"].pixels, "label": jnp.array(3)}}
    )
    assert plain.output.left[0].tolist() == [9.0]

    like = jax.tree.map(jnp.zeros_like, x)
    restored = jfuzz.load(path, like=like)
    assert bits(restored.findings[0].input) == bits(x)
    assert restored.failures.inputs["batch"].pixels.tolist() == [[0.5, 0.25]]
    assert bits(jfuzz.load(path, like=(like, y)).findings[0].output) == bits(y)

    with pytest.raises(jfuzz.InputError, match=r"dict\(batch=Batch\(pixels=\*, label=\*\)\)"):
        jfuzz.load(path, like=Pair(1, 2))


def test_the_files_need_only_numpy_and_json(tmp_path):
    with np.load(
        saved(tmp_path, handmade.full_result()) / "result.npz", allow_pickle=False
    ) as file:
        entry = json.loads(file["document.json"])["result"]["findings"][0]["input"]
        assert file[entry["array"]].tolist() == pytest.approx([1, 88.9, 3])


def test_identity_and_checkpoint_outlast_later_saves(tmp_path):
    path = saved(tmp_path, handmade.result(), {"domain": "box(0, 1)"})
    assert load_checkpoint(path) is None
    store = Store.open(path)
    arrays = {"a/b": np.arange(3), "['x']": np.array(True)}
    store.save_checkpoint({"step": np.int32(2), "best": float("inf")}, arrays)
    store.save_result(handmade.full_result())
    store.close()
    assert load_identity(path) == {"domain": "box(0, 1)"}
    assert len(jfuzz.load(path).findings) == 1
    meta, loaded = load_checkpoint(path)
    assert meta == {"step": 2, "best": float("inf")}
    assert bits(loaded) == bits(arrays)


def test_other_work_is_never_overwritten(tmp_path):
    campaign = saved(tmp_path, handmade.full_result())
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    refusals = {
        campaign: "already holds a campaign",
        tmp_path: "not empty",
        notes: "is a file",
        notes / "below": "Can't save",
        "gs://bucket/run": "URL",
        True: "path of its directory",
    }
    for path, message in refusals.items():
        with pytest.raises(jfuzz.InputError, match=message):
            Store.create(path, handmade.result())
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "run"]
    assert notes.read_text() == "mine"
    assert len(jfuzz.load(campaign).findings) == 1


def test_what_a_kill_during_the_first_save_leaves_counts_as_empty(tmp_path):
    (tmp_path / ".jfuzz.lock").touch()
    (tmp_path / ".result.npz.partial").write_bytes(b"PK")
    with pytest.raises(jfuzz.InputError, match="no campaign"):
        jfuzz.load(tmp_path)
    Store.create(tmp_path, handmade.result()).close()
    assert jfuzz.load(tmp_path).executions == 20_480


def test_a_live_writer_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    path = saved(tmp_path, handmade.result())
    code = "import sys, jfuzz._results.storage as s; held = s.Store.open(sys.argv[1]); input('\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code, path], **pipes) as writer:
        try:
            assert writer.stdout.readline()
            with pytest.raises(jfuzz.InputError, match="Another run is saving"):
                Store.open(path)
            assert jfuzz.load(path).executions == 20_480
        finally:
            writer.kill()
    store = Store.open(path)
    with pytest.raises(jfuzz.InputError, match="Another run is saving"):
        Store.open(path)
    store.close()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("left", ["by another host", "empty"])
def test_without_flock_a_killed_writers_lock_expires(tmp_path, monkeypatch, number, left):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.4)
    store, lease = Store.create(tmp_path, handmade.result()), tmp_path / ".jfuzz.lock.lease"
    record = lease.read_text().replace(socket.gethostname(), "elsewhere")
    store.close()
    lease.write_text("" if left == "empty" else record)
    (tmp_path / ".jfuzz.lock").write_text("1\nelsewhere\n")  # As the first release left it.
    store = Store.open(tmp_path)
    store.save_result(handmade.full_result())
    store.close()
    assert len(jfuzz.load(tmp_path).findings) == 1


def test_without_flock_a_live_writer_keeps_others_out(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.5)
    store = Store.create(tmp_path, handmade.result())
    with pytest.raises(jfuzz.InputError, match="Another run is saving"):
        Store.open(tmp_path)
    store.close()


def test_an_array_that_claims_more_than_it_holds_is_refused(tmp_path):
    file = saved(tmp_path, handmade.full_result()) / "result.npz"
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name in members.keys() - {"0.npy"}:
            archive.writestr(name, members[name])
        with archive.open("0.npy", "w") as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (10**13,)}
            np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(jfuzz.InputError, match="damaged.*header claims"):
        jfuzz.load(file.parent)


def test_a_full_disk_leaves_the_earlier_files_and_no_litter(tmp_path, monkeypatch):
    store = Store.create(tmp_path / "run", handmade.full_result())
    store.save_checkpoint({"step": 1}, {})
    before = {file.name: file.read_bytes() for file in store.path.iterdir()}

    def write_until_full(stream, *args, **kwargs):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", write_until_full)
    for save in (
        lambda: store.save_result(handmade.result()),
        lambda: store.save_checkpoint({"step": 2}, {"a": np.ones(3)}),
        lambda: Store.create(tmp_path / "new", handmade.result()),
    ):
        with pytest.raises(OSError, match="No space"):
            save()
    assert {file.name: file.read_bytes() for file in store.path.iterdir()} == before
    assert os.listdir(tmp_path) == ["run"]
    store.close()


def test_damage_is_reported_and_never_misread(tmp_path):
    file = saved(tmp_path, handmade.full_result()) / "result.npz"
    whole, noticed = file.read_bytes(), 0
    places = np.random.default_rng(0).choice(len(whole), 150, replace=False)
    for place in places:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            loaded = jfuzz.load(file.parent)
        except jfuzz.InputError as error:
            noticed += "is damaged" in str(error)
        else:  # The bit was in a time stamp or the like.
            assert_same(loaded, handmade.full_result())
    assert noticed > len(places) / 2
    for length in (0, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(jfuzz.InputError, match="result.npz is damaged"):
            jfuzz.load(file.parent)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "result.npz", "w") as archive:
        archive.writestr("document.json", '{"jfuzz_format": 2}')
    for read in (jfuzz.load, Store.open):
        with pytest.raises(jfuzz.InputError, match="version 2.*Upgrade"):
            read(tmp_path)
