"""Benchmark jaxino and its peers, and print Markdown tables."""

import argparse
import dataclasses
import importlib
import os
import time
from pathlib import Path

from benchmarks.report import Options, describe_machine
from benchmarks.suites import SUITES


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)"
    )
    parser.add_argument(
        "--only", nargs="+", default=(), metavar="NAME", help="rows whose name contains a NAME"
    )
    parser.add_argument("--no-peers", action="store_true", help="measure only jaxino")
    parser.add_argument(
        "--models", type=Path, metavar="DIR", help="a directory of flux models as .npz files"
    )
    parser.add_argument(
        "--posteriors", type=Path, metavar="DIR", help="a directory of posteriordb data as .npz"
    )
    parser.add_argument(
        "--gpu", action="store_true", help="run the GPU benchmark, for at most eight minutes"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; use {', '.join(SUITES)}")
    if arguments.models and not arguments.models.is_dir():
        parser.error(f"--models: {arguments.models} is not a directory")
    if arguments.gpu and arguments.suites:
        parser.error("--gpu takes no suites; select its rows with --only")
    return arguments


def configure_jax(gpu):
    """Configure JAX through environment variables, which subprocesses inherit."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if gpu:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # Otherwise the peers would sample a TF32 approximation of the target.
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"

    import jax

    if gpu and jax.default_backend() != "gpu":
        raise SystemExit("--gpu: JAX found no GPU device. Install jax[cuda], or omit --gpu.")


def main():
    arguments = parse_arguments()
    start = time.monotonic()
    configure_jax(arguments.gpu)
    print(describe_machine(), flush=True)
    options = Options(
        arguments.only, not arguments.no_peers, arguments.models, arguments.posteriors
    )
    if arguments.gpu:
        from benchmarks.gpu import suite

        suite.run_suite(dataclasses.replace(options, deadline=start + suite.TIMEOUT))
        return
    for name in arguments.suites or SUITES:
        importlib.import_module(f"benchmarks.suites.{name}").run_suite(options)


if __name__ == "__main__":
    main()
