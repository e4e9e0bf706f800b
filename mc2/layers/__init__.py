"""How a package's layer is entered, and the parts that it can carry."""
