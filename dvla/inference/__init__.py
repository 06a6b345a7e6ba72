"""Ways to run the network that leave its definition unchanged."""
