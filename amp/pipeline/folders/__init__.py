"""Several models that belong together, and the folder that holds them."""
