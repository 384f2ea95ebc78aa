"""The three kinds of task, behind one interface: pairs, chat with tools, and state tracking."""
