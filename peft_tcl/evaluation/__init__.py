"""Predict the answers to test examples, and score them."""
