"""Types, settings and small utilities. Nothing here imports the rest of mc2."""
