"""Rollouts of a policy in simulation."""
