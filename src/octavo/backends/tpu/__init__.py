"""TPUs: JAX, and one Pallas kernel for attention."""
