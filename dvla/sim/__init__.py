"""Simulation in LIBERO: the environment and its tasks, policy evaluation, and demonstration datasets."""
