"""The names that commands offer as choices. This module imports nothing, so `--help` stays quick."""

STREAMS = ("todcl37", "sgd", "taskmaster", "multiwoz", "disjoint13", "blurry16", "clinc150")
MODES = ("intent", "dst", "nlg", "e2e")
SPLITS = ("train", "validation", "test")
SCORERS = ("strict", "todcl")
