"""What the dialects share: a conversation goes in, and deltas come out."""
