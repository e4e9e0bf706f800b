"""The flags that change a script's model. Their patches stay for good, and do nothing while the flags are unset."""
