"""What ``mc2.enable()`` patches, and ``mc2.disable()`` restores."""
