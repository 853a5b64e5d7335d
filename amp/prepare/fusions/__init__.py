"""One kind of pattern in each module, behind the interface in `amp.prepare.match`."""
