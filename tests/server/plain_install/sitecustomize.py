"""Hides torch and JAX from the servers under test, as a plain install has neither."""

import sys

sys.modules["torch"] = sys.modules["jax"] = None
