"""The `Robot` protocol, the real-time control loop, and a UR5e and a simulated robot that implement the protocol."""
