"""Running models in onnxruntime, as they are or as their twins."""
