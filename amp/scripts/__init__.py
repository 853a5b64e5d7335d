"""Following a user's script into each of its processes, for `amp record` and `amp emulate`."""
