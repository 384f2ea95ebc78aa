# peft-tcl benchmark --config benchmarks/presets/ablations.yaml
#
# tcl with one thing changed at a time, on the examples of methods.yaml.
data: clinc150
tasks: [banking, home, work]
method:
  - tcl:bottleneck-size=32
  - tcl:bottleneck-size=48
  - tcl:norm=post
  - tcl:hypernetwork=none
  - tcl:orthogonal-updates=false
learning-rate: 6e-3
max-examples: 150
max-test-examples: 100
max-eval-examples: 0
epochs: 2
batch-size: 16
max-new-tokens: 10
final-only: true
output-dir: runs/ablations
