"""Work out which task a request belongs to."""
