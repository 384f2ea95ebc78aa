# peft-tcl benchmark --config benchmarks/presets/tcl-sgd19-e2e.yaml
#
# The TCL paper's comparison on its 19 SGD domains, end to end, cut down for one GPU. The base, the rates and
# the adapters' widths are the paper's. The methods with one model do not route, so they need not learn the prompts.
data: sgd
mode: e2e
model: openai-community/gpt2
method:
  - tcl
  - tcl-paper
  - adaptercl:bottleneck-size=300
  - replay:prompt-loss-weight=0,memory-size=950
  - multi:prompt-loss-weight=0
max-examples: 1000
max-test-examples: 200
max-eval-examples: 0
epochs: 3
batch-size: 20
gradient-accumulation-steps: 1
max-new-tokens: 100
final-only: true
jobs: 5
output-dir: runs/tcl-sgd19-e2e
