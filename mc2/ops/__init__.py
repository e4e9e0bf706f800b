"""The operations, and the dispatcher that takes them to a backend."""
