"""Loading, normalising and saving models, with their weights streamed."""
