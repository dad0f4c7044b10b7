"""Preprocessing of linear constraints into a rounded, full-dimensional polytope.

Host code, in float64. Importing SciPy takes far longer than preparing a small polytope, so it
is imported only where a linear program or a large factorisation is needed.
"""

from jaxino.geometry.polytope import Polytope
from jaxino.geometry.rounding import RoundedPolytope, round_polytope

__all__ = ["Polytope", "RoundedPolytope", "round_polytope"]
