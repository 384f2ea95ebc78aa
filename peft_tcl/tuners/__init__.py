"""PEFT tuners that hold a bank of tasks in one adapter."""
