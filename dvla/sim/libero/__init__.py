"""The LIBERO environment, its tasks and the scripted expert."""
