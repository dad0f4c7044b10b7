"""Integrals of logconcave functions, by annealed importance sampling."""

from jaxino.integration.driver import log_normalizer, log_volume
from jaxino.integration.estimate import Estimate

__all__ = ["Estimate", "log_normalizer", "log_volume"]
