"""All that is done for what an earlier release stored. docs/format.md says what each version changed."""
