"""What keeps a customer's details out of a bank. docs/privacy.md describes it."""
