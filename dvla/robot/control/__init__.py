"""The real-time control loop and its controllers."""
