"""`mc2 run` puts this folder on PYTHONPATH, for the interpreters that its script starts."""
