"""The parts of scripts/gpu_check.py. docs/gpu-check.md describes the whole."""
