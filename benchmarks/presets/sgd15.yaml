# peft-tcl benchmark --config benchmarks/presets/sgd15.yaml
#
# Continual state tracking on 15 SGD services, in the five published orders. It is meant for a GPU.
data: sgd15
model: HuggingFaceTB/SmolLM2-135M-Instruct
method: [tcl]
orders: 5
jobs: 5
final-only: true
output-dir: runs/sgd15
