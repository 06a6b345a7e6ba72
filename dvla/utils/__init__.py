"""Devices, atomic files, directory locks, and the rule that tells a path from a Hub id. Only device.py needs torch."""
