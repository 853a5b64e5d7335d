"""Inputs for a model: read from files, made up, or recorded from an application."""
