"""Reads, writes and samples LeRobot datasets. dvla writes version 3.0, with masks and prompts in extra columns.

Start at `dataset.Dataset` for reading, `writer.DatasetWriter` for writing and `sampler.ExampleSampler` for training.
"""
