"""Chains on several devices and hosts. JAX fixes those at start-up, so each case is a process."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxino
from jaxino.backends import mesh
from jaxino.kernels.composition import RunInputs
from jaxino.runtime.components import select_components

ROOT = Path(__file__).parents[1]
KEY_SEED, CHAINS = 0, 256
COLLECTIVE = re.compile(r"all[-_](reduce|gather|to[-_]all)|collective[-_]|reduce[-_]scatter")


def compute_statistics(result, mean, variance):
    """Errors of the first two moments in standard errors, and a checksum of the draws."""
    moments = np.concatenate([result.draws - mean, (result.draws - mean) ** 2 - variance], -1)
    means = moments.mean(1, np.float64)
    return {
        "z": float(np.max(np.abs(means.mean(0)) / means.std(0) * np.sqrt(len(means)))),
        "distinct chains": len(np.unique(result.draws[:, :, 0], axis=0)),
        "sum": float(result.draws.sum(dtype=np.float64)),
    }


def run_on_four_devices(directory):
    """V is exponential in x >= 0 with rates 1, 10 and 100."""
    rates = np.array([1.0, 10.0, 100.0])
    problem = {"domain": jaxino.Polytope(bounds=[(0, None)] * 3), "args": (rates,)}
    key = jax.random.key(KEY_SEED)
    result = jaxino.sample(key, jnp.dot, **problem, chains=CHAINS, progress=False)
    report = compute_statistics(result, 1 / rates, 1 / rates**2)

    sampler = result.sampler
    composition, backend = select_components(sampler.target, sampler.config, CHAINS)
    target, key_data = backend.put_on_device((sampler.target, np.zeros(4, np.uint32)))
    state, chains, counters = backend.init_warmup(target, np.zeros(3, np.float32))
    inputs = RunInputs(target, state.parameters, counters, key_data)
    [(_, (draws,), results, _)] = backend.run_sampling(inputs, [1], 1, chains)
    report["devices"] = len({shard.device for shard in draws.addressable_shards})
    _, _, update, run = mesh.build_sharded_programs(composition, backend.capacity, CHAINS)
    one = backend.put_on_device(np.int32(1))
    programs = {
        "run": run.lower(inputs, one, one, *chains),
        "update": update.lower(target, state, chains, results, key_data),
    }
    for name, program in programs.items():
        report[f"{name} communicates"] = bool(COLLECTIVE.search(program.compile().as_text()))

    for _ in range(30):
        inputs = RunInputs(target, state.parameters, counters, key_data)
        [(counters, _, results, _)] = backend.run_sampling(inputs, [1], 1, chains)
        state, chains = update(target, state, chains, results, key_data)
        backend.fetch_tree(state.status)  # a long queue of collectives can hang XLA:CPU
    shared = jax.tree.leaves(state._replace(window_start=None, accepted_steps=None))
    report["devices agree"] = all(
        np.array_equal(shard.data, leaf.addressable_shards[0].data)
        for leaf in shared
        for shard in leaf.addressable_shards
    )
    large = jaxino.sample(key, compute_laplace_potential, np.ones(120), args=(0.0,), ess=500)
    report["z with few chains"] = compute_statistics(large, 0, 2)["z"]
    return report


def compute_laplace_potential(x, centre):
    return jnp.abs(x - centre).sum()


def run_on_two_hosts(directory, port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    centre = np.array([3.0, -1.0])

    def run_sample(centre=centre, **keywords):
        key = jax.random.key(KEY_SEED)
        options = {"args": (centre,), "chains": CHAINS, "progress": False}
        return jaxino.sample(key, compute_laplace_potential, np.zeros(2), **options, **keywords)

    def get_error_message(**keywords):
        with pytest.raises(jaxino.JaxinoError) as caught:
            run_sample(**keywords)
        return str(caught.value)

    report = compute_statistics(run_sample(checkpoint=Path(directory, "run")), centre, 2)
    report["resumed"] = compute_statistics(
        run_sample(checkpoint=Path(directory, "run")), centre, 2
    )["sum"]
    report["one host is late"] = get_error_message(max_time=1e-9 if rank == "1" else None)
    report["data differ"] = get_error_message(centre=centre + int(rank))
    return report


def run_processes(devices, *commands):
    """Run each command in a process of its own, all at once, and return their reports."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": str(ROOT),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, *map(str, command)], env=environment, stdout=subprocess.PIPE
        )
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(re.search(rb"REPORT (.*)", output)[1]) for output in outputs]


def test_four_devices(tmp_path):
    (report,) = run_processes(4, ["run_on_four_devices", tmp_path])
    assert report["z"] < 5
    assert report["z with few chains"] < 6.5  # the largest of 240, with 31 degrees of freedom
    assert report["distinct chains"] == CHAINS
    assert report["devices"] == 4
    assert report["devices agree"]
    assert report["update communicates"]
    assert not report["run communicates"]


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    first, second = run_processes(
        2, *(["run_on_two_hosts", tmp_path, port, rank] for rank in (0, 1))
    )
    assert first["z"] < 5
    assert first["distinct chains"] == CHAINS
    assert first["sum"] == second["sum"] == first["resumed"] == second["resumed"]
    assert "max_time" in second["one host is late"]
    for report in (first, second):
        assert ".result" in report["one host is late"]
        assert "same problem" in report["data differ"]


if __name__ == "__main__":
    print("REPORT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
