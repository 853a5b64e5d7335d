"""Moving nodes to fp32 until the result is right."""
