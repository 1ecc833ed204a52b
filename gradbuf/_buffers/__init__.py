"""The memory of gradients and of sharded weights, and its layout."""
