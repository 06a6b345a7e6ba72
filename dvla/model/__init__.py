"""The network: π0, and the ways to show it a mask."""
