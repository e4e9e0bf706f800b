"""Watching a job while mc2 is enabled, to tell the user what was fused and what was not."""
