"""Everything that changes another package. It installs as ``mc2.patches``; its state is in ``mc2.patch_state``."""
