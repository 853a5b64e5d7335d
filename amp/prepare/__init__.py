"""Exact passes in fp32, which bring a model into the lowering in which precisions are chosen."""
