"""Exact passes in fp32, which bring a model into the form in which precisions are chosen."""
