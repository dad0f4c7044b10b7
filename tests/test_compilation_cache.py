"""JAX's persistent compilation cache, across processes."""

import json
import os
import subprocess
import sys

SCRIPT = """
import collections, json, sys
import jax, jax.numpy as jnp, jaxino
from scipy.optimize import Bounds

events, centre = collections.Counter(), float(sys.argv[1])
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
result = jaxino.sample(0, lambda x: jnp.abs(x - centre).sum(), domain=Bounds([-50] * 2, 50))
print(json.dumps(dict(events) | {"error": max(abs(result.mean - centre) / result.mcse)}))
"""


def test_a_second_process_with_other_data_compiles_nothing(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, centre], env=environment))
        for centre in ("1.5", "2.5")
    )
    assert first["cache_misses"] > 0 and "cache_misses" not in second
    assert second["cache_hits"] > 0 and second["error"] < 4
