"""Posteriors and evidence of NumPyro models, and In-and-Out as a kernel for `MCMC` and `Gibbs`."""

from jaxino.numpyro.evidence import estimate_log_evidence
from jaxino.numpyro.mcmc import InAndOut
from jaxino.numpyro.posterior import sample_posterior
from jaxino.numpyro.state import InAndOutState

__all__ = ["InAndOut", "InAndOutState", "estimate_log_evidence", "sample_posterior"]
