"""The parts of gradbuf.integrations.megatron."""
