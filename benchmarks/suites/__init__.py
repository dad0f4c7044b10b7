"""One module per suite. Each has `run_suite(options)`, which prints its tables."""

SUITES = (
    "densities",
    "large",
    "large_scaling",
    "polytopes",
    "constrained",
    "paper",
    "startup",
    "flux",
    "numpyro_mcmc",
    "batches",
    "accuracy",
    "posteriors",
    "integrals",
    "integrals_coverage",
    "integrals_volume",
    "integrals_boxes",
    "integrals_evidence",
    "timing",
    "host",
    "scaling",
)
