"""The names that commands offer as choices. This module imports nothing, so `--help` stays quick."""

STREAMS = ("todcl37", "sgd", "taskmaster", "multiwoz", "disjoint13", "blurry16", "clinc150", "sgd15")
WINDOWED_MODES = ("intent", "dst", "nlg", "e2e")
STATEFUL = "stateful"
MODES = (*WINDOWED_MODES, STATEFUL)
STATEFUL_STREAMS = ("sgd15",)  # which have no other mode
SPLITS = ("train", "validation", "test")
SCORERS = ("strict", "todcl")
