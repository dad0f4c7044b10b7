"""`save` and `load`. A file holds chains, parameters and domain; the caller supplies the rest."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxino.densities.quadratic import QuadraticPotential
from jaxino.domains.unconstrained import Unconstrained
from jaxino.errors import InputError, Status
from jaxino.kernels.sequential_conditional import BoxGaussianDensity, ChainProposal
from jaxino.protocols import Target
from jaxino.runtime import problem
from jaxino.runtime.alignment import align_potential, get_variable_names, read_ordered_args
from jaxino.runtime.components import StaticConfig
from jaxino.runtime.domain_argument import hide_closed_form, read_domain
from jaxino.runtime.host import check_untraced
from jaxino.runtime.sampler import Sampler
from jaxino.storage import file_keys, identity
from jaxino.storage.archive import (
    Archive,
    is_checkpoint,
    lock_path,
    read_archive,
    read_path,
    write_archive,
)
from jaxino.utils.algebra import AffineTransform
from jaxino.utils.arrays import convert_to_arrays
from jaxino.utils.pytrees import PositionSpec


def save(path: str | os.PathLike, sampler: Sampler) -> None:
    """Write a sampler to one file, atomically and without pickle.

    V, the domain and `args` are not stored, only enough to recognise them: `load` needs them again.

    Raises:
        InputError: `path` is a checkpoint, whose draws would be lost.
        WriteError: The file could not be written. It is also an `OSError`.
    """
    if not isinstance(sampler, Sampler):
        raise InputError(
            f"save(path, sampler) takes a Sampler, not {type(sampler).__name__}. "
            "Pass what warm_up returned, or result.sampler."
        )
    check_untraced("save", "Return the sampler, and save it then.", sampler)
    if np.ndim(sampler.status):
        raise InputError(
            "This is a batch of samplers. Save each one, taken out with "
            "jax.tree.map(lambda a: a[i], samplers)."
        )
    if sampler.status != Status.OK:
        raise InputError(
            f"This sampler has status {Status(int(sampler.status)).name}, so it cannot draw. "
            "Call warm_up without num_steps to learn why."
        )
    path, (header, arrays) = read_path(path), encode_problem(sampler)
    state = file_keys.encode_fields(sampler.chains, sampler.counters)
    write_archive(path, Archive(header, arrays | state), _protect_checkpoint(path))


@contextmanager
def _protect_checkpoint(path: Path) -> Iterator[None]:
    with lock_path(path):
        if is_checkpoint(path):
            raise InputError(
                f"{path} is a checkpoint, whose draws save would overwrite. Use another path, or "
                "delete the file first. load reads the sampler from a checkpoint too."
            )
        yield


def load(
    path: str | os.PathLike, V: Any = None, x0: Any = None, *, domain: Any = None, args: Any = ()
) -> Sampler:
    """Read a sampler that `save` or a checkpoint wrote. It continues with the very same draws.

    Args:
        path: The file.
        V, domain, args: Those that the sampler was last run with.
        x0: Needed only if positions hold containers other than dicts, lists and tuples.

    Raises:
        InputError: The file is missing, damaged, from a later format or for a different problem.
    """
    path = read_path(path)
    return decode_sampler(path, read_archive(path), V, x0, domain, args)


def encode_problem(sampler: Sampler) -> Archive:
    """Return the part of a file that stays the same while the chains run."""
    (density, domain), config, digest = sampler.target, sampler.config, sampler.polytope_digest
    header = {
        "position": file_keys.describe_position(sampler.position_spec),
        "method": config.method,
        "max_trials": config.max_trials,
        "check_convexity": config.check_convexity,
        "uniform": density.is_uniform,
        "charted": density.is_reparameterized,
        "args": identity.compute_args_digest(sampler),
        "polytope": None if digest is None else np.asarray(digest).tobytes().hex(),
    }
    header |= {"new_args": True} if sampler.has_new_args else {}
    arrays = file_keys.encode_parameters(sampler.parameters, config.method)
    arrays |= identity.encode_test_points(sampler) | file_keys.encode_domain(domain)
    if isinstance(density, BoxGaussianDensity):
        arrays |= file_keys.encode_fields(density.proposal)
    if sampler.transform_bits is not None:
        arrays["exact_chart"] = np.ascontiguousarray(sampler.transform_bits).view(np.float64)
    return Archive(header, arrays)


def _read_position_spec(path: Path, stored: dict[str, Any], x0: Any) -> PositionSpec:
    containers, expected = stored["containers"], stored["arrays"]
    try:
        x0 = file_keys.build_example(containers) if x0 is None else convert_to_arrays(x0, "x0")
    except file_keys.UnknownContainerError as error:
        raise InputError(
            f"The positions in {path} hold a {error}, which the file cannot rebuild. Pass x0 too."
        ) from None
    found = file_keys.describe_position(spec := PositionSpec.from_position(x0))["arrays"]
    identity.require_match(path, found == expected, f"x0 holds {found}, and the file {expected}")
    return spec


def decode_without_density(path: Path, stored: Archive, x0: Any, polytope: Any) -> Sampler:
    """Return all that the file holds of a sampler. It can describe draws, but not make them."""
    header, arrays = stored
    spec = _read_position_spec(path, header["position"], x0)
    config = StaticConfig(header["method"], header["max_trials"], header["check_convexity"])
    target = Target(None, file_keys.decode_polytope(arrays) or Unconstrained(spec.size))  # type: ignore[arg-type]
    parameters, matrix = (
        file_keys.decode_parameters(arrays, config.method),
        arrays.get("exact_chart"),
    )
    config = config.match_parameters(parameters)
    bits = None if matrix is None else np.ascontiguousarray(matrix).view(np.uint32)
    state: Any = parameters, *file_keys.decode_state(arrays), np.int32(Status.OK), bits, None
    fields = spec, get_variable_names(polytope, x0), config, np.bool_("new_args" in header)
    return Sampler(target, *state, *fields, getattr(polytope, "cycle_names", ()))  # type: ignore[call-arg, arg-type]


def decode_sampler(path: Path, stored: Archive, V: Any, x0: Any, domain: Any, args: Any) -> Sampler:
    """Rebuild a sampler around the caller's V, in the stored coordinates, and verify it."""
    header, arrays = stored
    spec = _read_position_spec(path, header["position"], x0)
    polytope, contains, _ = parts = read_domain(V, spec.unravel(np.zeros(spec.size)), domain)
    args = read_ordered_args(args, get_variable_names(polytope, x0))
    check_concrete = partial(check_untraced, "Reading a file", "Call load first, outside it.")
    check_concrete(V, polytope and polytope.get_arrays(), args)
    sampler = decode_without_density(path, stored, x0, polytope)
    dtype = sampler.chains.potential.dtype
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InputError(
            f'{path} holds {dtype} chains. Call jax.config.update("jax_enable_x64", True) first.'
        )
    prepared, matrix = file_keys.decode_polytope(arrays), arrays.get("exact_chart")
    require = partial(identity.require_match, path)
    reason = f"its domain was {'not ' * (prepared is None)}a Polytope"
    require((polytope is None) == (prepared is None), reason)
    is_same = polytope is None or identity.is_same_polytope(polytope, header["polytope"], prepared)
    require(is_same, "the polytope's data have changed")
    if isinstance(V, QuadraticPotential):
        V = align_potential(V, polytope, x0, spec)
        require(V.size == spec.size, f"it has {spec.size} variables, and V has {V.size}")
    V, was_uniform = hide_closed_form(V, parts), header["uniform"]
    reason = f"it was made {'without' if was_uniform else 'with'} a V"
    require((V is None) == was_uniform, reason + " or a predicate" * (polytope is not None))

    if header["charted"]:
        require(isinstance(V, QuadraticPotential | None), "its V was a Gaussian or a Linear")
        transform = (
            prepared.build_transform()
            if matrix is None
            else AffineTransform(matrix[:, 0], matrix[:, 1:])
        )
        density = problem.build_quadratic_density(V and V.quadratic, transform, dtype)
        if "proposal.rows" in arrays:
            proposal = file_keys.decode_fields(ChainProposal, arrays)
            density = BoxGaussianDensity(density.get_quadratic_form(), proposal)
        target = Target(density, prepared)
    else:
        target = problem.build_target(V, contains, spec, dtype, args, prepared)
    check_concrete(target)  # V may close over a tracer
    digest = None if polytope is None else problem.compute_polytope_digest(polytope)
    sampler = dataclasses.replace(sampler, target=target, polytope_digest=digest)
    return identity.verify_sampler(path, stored, sampler)
