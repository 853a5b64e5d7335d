"""Analysis that ends in a Plan. Nothing here edits a model."""
