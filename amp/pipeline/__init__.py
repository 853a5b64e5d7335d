"""The steps of the pipeline that `amp.api` strings together."""
