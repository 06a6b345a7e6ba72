"""Reads the π0 checkpoints of openpi (JAX and PyTorch), LeRobot and transformers. `pipeline.py` lists the steps."""
