"""Tasks that learn annotated dialogues, and write the change to the state at each turn."""
