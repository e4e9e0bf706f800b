"""The operations, and the one door to the backends."""
