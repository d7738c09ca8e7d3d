"""Plain NumPy: slow, and the oracle for the other back ends."""
