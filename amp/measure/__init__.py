"""Measuring the ranges and sizes of inner tensors."""
