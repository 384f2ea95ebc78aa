# peft-tcl benchmark --config benchmarks/presets/tcl-sgd19.yaml
#
# The TCL paper's comparison on its 19 SGD domains, for intents, cut down for a CPU. The base, the rates and the adapters'
# widths are the paper's. Its batch of 80 would leave two steps a task. The methods with one model do not route, so they
# need not learn the prompts.
data: sgd
mode: intent
model: openai-community/gpt2
method:
  - tcl
  - tcl-paper
  - adaptercl:bottleneck-size=300
  - replay:prompt-loss-weight=0,memory-size=95
  - multi:prompt-loss-weight=0
max-examples: 160
max-test-examples: 20
max-eval-examples: 0
epochs: 1
batch-size: 4
gradient-accumulation-steps: 1
max-new-tokens: 12
final-only: true
output-dir: runs/tcl-sgd19
