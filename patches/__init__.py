"""The changes that mc2 makes in other packages. ``table.py`` lists them all. This installs as ``mc2.patches``."""
