"""The parts of a training run. `run_training` in train.py calls them in order."""
