"""Which blocks of the KV cache hold what. The back ends own the bytes."""
