"""A read-only view of a model: types, precision sites, costs."""
