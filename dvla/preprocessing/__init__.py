"""The one path from an observation to model inputs."""
