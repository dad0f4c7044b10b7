"""A robust regression on scikit-learn's diabetes data, with kinks and sign constraints."""

import jax.numpy as jnp
from sklearn.datasets import load_diabetes

import jaxino

data = load_diabetes()
features, response = ((a - a.mean(0)) / a.std(0) for a in (data.data, data.target))


def V(slopes):
    """Laplace errors and a Laplace prior."""
    return jnp.abs(response - features @ slopes).sum() / 0.55 + jnp.abs(slopes).sum()


# Body mass and blood pressure can only make the disease worse.
bounds = [(0 if name in ("bmi", "bp") else None, None) for name in data.feature_names]
domain = jaxino.Polytope(bounds=bounds, names=data.feature_names)
result = jaxino.sample(0, V, domain=domain)
print(result)

print("\n90% credible intervals:")
for name, (low, high) in zip(result.labels, result.compute_quantiles([0.05, 0.95]).T, strict=True):
    print(f"{name:<4}{low:7.3f} to {high:6.3f}")
