"""The one linear, and the Functions and custom operators that wrap it."""
