"""Making samples from texts, pictures and sounds, as an application of the model would."""
