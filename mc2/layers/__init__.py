"""How a package's layer is entered, and the add-ons that it can carry."""
