"""The replacement for torch's DistributedDataParallel."""
