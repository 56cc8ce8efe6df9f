"""Scenarios that need their own process, with several CPU devices. `test_mesh.py` starts them."""

import json
import os
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jfuzz
from jfuzz import domains, strategies
from jfuzz._campaign.search import Search
from jfuzz._core.sharding import Placement

WEIGHTS = np.float32(np.random.default_rng(0).normal(size=(12, 4)))
SEEDS, BOX = np.zeros((3, 12), np.float32), domains.box(-1, 1)


def fragile(weights, x):
    return jnp.log(0.7 * jnp.abs(weights).sum(0) - x @ weights)


def really_fails(x):
    return (np.asarray(x) @ WEIGHTS > 0.69 * abs(WEIGHTS).sum(0)).any()


def summary(result):
    assert all(really_fails(finding.input) for finding in result.findings)
    found = [(f.execution, f.site.primitive, f.input.tolist()) for f in result.findings]
    return {"found": found, "executions": result.executions, "seconds": result.seconds}


def exchanged_bytes(text):
    shapes = re.findall(r"= (.*?) (?:all-\w+|all-to-all|collective-permute|reduce-scatter)\(", text)
    sizes = re.findall(r"\w+\[([\d,]*)\]", " ".join(shapes))
    return sum(4 * np.prod([int(n) for n in size.split(",") if n]) for size in sizes)


def shares():
    placement, traffic = Placement.of(jax.make_mesh((4,), ("lanes",)), []), []
    arrays = placement.put([WEIGHTS])
    for corpus_size, seeds in ((256, SEEDS), (4096, SEEDS), (256, np.zeros((1025, 12), "f"))):
        strategy = strategies.tensorfuzz(corpus_size=corpus_size)
        search = Search.of(fragile, None, BOX, strategy, False, 1024)
        compiled = search.compiled(seeds, WEIGHTS, placement)
        state = compiled.fused(compiled.start(np.uint32([0, 1]), seeds, arrays), arrays, 1024)
        state = compiled.advance(state, arrays, 3, 10**6)
        assert {s.data.shape for s in state.lanes.code.floats.addressable_shards} == {(256, 12)}
        traffic.append(exchanged_bytes(compiled.fused_steps.as_text()))
    assert {s.data.shape for s in state.inputs.addressable_shards} == {(257, 12)}
    assert 0 < traffic[0] == traffic[1] < 1024 * 12 * 4

    lanes = jax.device_put(
        np.float32([1, -0.0, np.nan, 3]), NamedSharding(placement.mesh, P("lanes"))
    )
    picked = jax.jit(placement.pick)(lanes, np.array([1, 2]))
    assert np.signbit(picked[0]) and np.isnan(picked[1])


def sharded_params():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    weights = jax.device_put(WEIGHTS, NamedSharding(mesh, P(None, "model")))
    placement = Placement.of(None, [weights])
    assert placement.axes == ("data",)
    assert placement.put(weights).addressable_shards[0].data.shape == (12, 2)
    with pytest.raises(jfuzz.InputError, match="multiple of 2"):
        jfuzz.run(fragile, SEEDS, params=weights, domain=BOX, batch_size=33)
    with pytest.raises(jfuzz.InputError, match="another one"):
        jfuzz.run(fragile, SEEDS, params=weights, mesh=jax.make_mesh((4,), ("x",)))
    with jax.set_mesh(mesh):
        result = jfuzz.run(fragile, SEEDS, params=weights, domain=BOX, max_findings=1)
        assert len(summary(result)["found"]) == 1

        fuzzer = jfuzz.Fuzzer(fragile, domain=BOX, strategy=strategies.random_walk(), mesh=mesh)

        @jax.jit
        def search(weights):
            state = fuzzer.init(0, SEEDS, weights)
            return jax.lax.fori_loop(0, 200, lambda _, s: fuzzer.step(s, weights)[0], state)

        state = search(weights)
        assert state.lanes.seed_index.sharding.spec[0] is not None
        assert len(summary(fuzzer.result(state, weights))["found"]) == 1


def campaign(**options):
    mesh = jax.make_mesh((jax.device_count(),), ("lanes",))
    strategy = strategies.tensorfuzz(corpus_size=64)
    common = {"params": WEIGHTS, "domain": BOX, "strategy": strategy, "mesh": mesh}
    return jfuzz.run(fragile, options.pop("seeds", SEEDS), **common, **options)


def together(port, process, directory):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=30,
    )
    with pytest.raises(jfuzz.InputError, match="different seeds"):
        campaign(seeds=SEEDS + int(process) / 2)
    with pytest.raises(jfuzz.InputError):
        campaign(save_to=os.path.dirname(__file__))
    many = np.zeros((65, 12), np.float32)
    result = campaign(seeds=many, batch_size=64, max_findings=1, progress=True)
    print(json.dumps(summary(result)), flush=True)
    campaign(batch_size=64, max_seconds=240, save_to=directory)


def resumed(directory, executions):
    result = campaign(resume=directory, batch_size=96, max_executions=int(executions))
    print(json.dumps(summary(result) | {"warnings": result.warnings, "kept": result.corpus_size}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
