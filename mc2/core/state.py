"""Whether mc2 is on. It is not in ``patches/``, of which ``import patches`` in a checkout would load a second copy."""

enabled = False

overlaps = False
"""Whether mc2 is on, and ``--mc2-compare`` has not set its overlap aside. ``config.set_overlap`` keeps it."""

slow_calls = 0
"""Counts the calls that were checked or tuned. A step with one of them says nothing about speed."""

activated = False
"""Whether this process has read its flags, from ``mc2 run`` or from the environment."""

reached: set[int] | None = None
"""The ids of the layers and weights whose calls have come to mc2. None except while the first step is watched."""
