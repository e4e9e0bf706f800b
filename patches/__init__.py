"""Everything that changes another package. It installs as ``mc2.patches``; its state is in ``mc2.core.patch_state``."""
