"""Teach a finished task a few corrections, while it rehearses on requests that it writes for itself."""
