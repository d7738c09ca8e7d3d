"""NVIDIA and AMD GPUs, through PyTorch and Triton."""
