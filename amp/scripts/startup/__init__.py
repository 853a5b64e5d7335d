"""Holds `sitecustomize` alone, since this folder is put on the path of a user's script."""
