"""Compile for an H100 without one, and count kernel launches per host synchronisation.

Run `python -m benchmarks.gpu.launches` with `jax[cuda13]` installed. It exits with status 1 if an
innermost dynamic loop has too few launches, or if the fused kernel is missing or does not compile.
Nothing is autotuned here, so a physical GPU may fuse somewhat differently.
"""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import jaxino
from benchmarks import problems
from benchmarks.report import Options, print_table
from benchmarks.targets import build_logistic_regression, build_product_laplace, build_rotated_cube
from jaxino.ops.fused_reflections import integrate_fused
from jaxino.ops.trajectories import build_test_trajectories
from jaxino.utils.platforms import platform_override

MIN_LAUNCHES, CHAIN_COUNT = 30, 32_768
ROW_COUNTS = 16, 50, 200, 1000, 2700, 8192
CAPTION = (
    "The minimum number of kernel launches per iteration of an innermost dynamic loop of "
    f"`Sampler.run` or `chain.run`, compiled for an H100 with {CHAIN_COUNT:,} chains."
)
_DEVICE_FIELDS = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "device_vendor": '"NVIDIA Corporation"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    **dict(zip((f"block_dim_limit_{a}" for a in "xyz"), (2**31 - 1, 65535, 65535), strict=True)),
    **dict(zip((f"thread_dim_limit_{a}" for a in "xyz"), (1024, 1024, 64), strict=True)),
    **dict.fromkeys(("driver_version", "runtime_version"), '"13.0.0"'),
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}


def compile_for_h100(function, *arguments):
    """Return the optimised HLO of `function(*arguments)`."""
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE_FIELDS.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        "dnn_version_info { major: 9 minor: 10 } "
        f"device_description_str: {_DEVICE_FIELDS['name']}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    abstract_arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments
    )
    with platform_override("gpu"):
        return jax.jit(function).lower(*abstract_arguments).compile().as_text()


def list_launch_counts(hlo):
    """Return the launches per iteration of each innermost loop with a dynamic trip count.

    Copies of scalars and of arrays count, because each is a launch.
    """
    computations = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.S | re.M))
    launch_counts = []

    def count_launches(name):
        total = 0
        for line in computations[name].splitlines():
            operation = re.search(r" (fusion|custom-call|copy|while|conditional|call)\(", line)
            if operation is None:
                continue
            if operation[1] == "while":
                previous_loop_count = len(launch_counts)
                body_launches = count_launches(re.search(r"body=(%[\w.-]+)", line)[1])
                trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)', line)
                if trip_count is None and len(launch_counts) == previous_loop_count:
                    launch_counts.append(body_launches)
                total += body_launches * (int(trip_count[1]) if trip_count else 1)
            elif operation[1] in ("conditional", "call"):
                callees = computations.keys() & re.findall(r"%[\w.-]+", line[operation.end() :])
                total += max(map(count_launches, callees))
            else:
                total += 1
        return total

    count_launches(re.search(r"^ENTRY (%\S+)", hlo, re.M)[1])
    return launch_counts


def compile_sampler(V=None, x0=None, x64=False, **keywords):
    key = jax.random.PRNGKey(0)
    with jax.enable_x64(x64):
        warm_up = partial(jaxino.warm_up, V=V, x0=x0, chains=CHAIN_COUNT, num_steps=1, **keywords)
        return compile_for_h100(lambda s, k: s.run(k, 4), jax.eval_shape(warm_up, key), key)


def compile_density(target, **keywords):
    return compile_sampler(target.V, target.x0, domain=target.contains, **keywords)


def compile_polytope(problem, **keywords):
    domain = jaxino.Polytope(**problem.constraints)
    return compile_sampler(problem.build_potential(), domain=domain, **keywords)


def compile_paper_chain(max_trials):
    chain = jaxino.in_and_out(lambda x: jnp.sum(x**2) / 2, 0.01, max_trials=max_trials)
    keys = jax.random.split(jax.random.PRNGKey(0), CHAIN_COUNT)
    states = jax.eval_shape(jax.vmap(chain.init), np.zeros((CHAIN_COUNT, 20), np.float32), keys)
    return compile_for_h100(chain.run, keys[0], states, np.int32(1))


# Maps each row name to (compile function, whether the HLO must contain the fused kernel).
PROGRAMS = {
    "logistic regression": (partial(compile_density, build_logistic_regression()), False),
    "product Laplace": (partial(compile_density, build_product_laplace()), False),
    "predicate": (partial(compile_density, build_rotated_cube()), False),
    "max_trials=4": (partial(compile_density, build_product_laplace(), max_trials=4), False),
    'method="lifted"': (partial(compile_density, build_product_laplace(), method="lifted"), False),
    "dense polytope": (partial(compile_polytope, problems.build_random_facets()), True),
    "sparse polytope": (partial(compile_polytope, problems.build_simplex()), True),
    "truncated Gaussian": (partial(compile_polytope, problems.build_gaussian_orthant()), True),
    "polytope in float64": (
        partial(compile_polytope, problems.build_random_facets(), x64=True),
        False,
    ),
    "`chain.run`, max_trials=1": (partial(compile_paper_chain, 1), False),
    "`chain.run`, max_trials=16": (partial(compile_paper_chain, 16), False),
}


def main():
    failures = []

    def check_program(name):
        compile_program, requires_fused_kernel = PROGRAMS[name]
        hlo = compile_program()
        counts, is_fused = list_launch_counts(hlo), "mosaic_gpu" in hlo
        if min(counts, default=math.inf) < MIN_LAUNCHES or is_fused != requires_fused_kernel:
            failures.append(name)
        return {"Fewest launches": min(counts), "Fused kernel": "yes" if is_fused else "no"}

    print_table(
        Options(),
        "Launches per synchronisation",
        CAPTION,
        ["Program", "Fewest launches", "Fused kernel"],
        {name: partial(check_program, name) for name in PROGRAMS},
    )
    for row_count in ROW_COUNTS:
        for precision in (None, 1.0):
            compile_for_h100(integrate_fused, *build_test_trajectories(row_count, 256, precision))
    print(f"\nThe fused kernel compiles for row counts of {', '.join(map(str, ROW_COUNTS))}.")
    if failures:
        raise SystemExit(
            f"Programs with fewer than {MIN_LAUNCHES} launches per iteration, or with the fused "
            f"kernel unexpectedly present or absent: {failures}"
        )


if __name__ == "__main__":
    main()
