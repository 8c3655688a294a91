"""Runs llguidance in processes of its own, where a crash or a costly grammar harms nobody else."""
