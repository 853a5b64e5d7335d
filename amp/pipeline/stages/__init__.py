"""The stages of a conversion that run models, and their retries."""
