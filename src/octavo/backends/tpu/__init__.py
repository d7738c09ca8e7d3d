"""TPUs. They can be planned for, but there are no kernels to run."""
