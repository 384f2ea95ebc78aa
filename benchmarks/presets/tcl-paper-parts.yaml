# peft-tcl benchmark --config benchmarks/presets/tcl-paper-parts.yaml
#
# TCL differs from AdapterCL in its hypernetwork and in where its layer norm stands. This takes the two apart.
data: sgd
mode: dst
model: openai-community/gpt2
tasks: [sgd_media, sgd_banks, sgd_weather]
method:
  - tcl-paper
  - tcl-paper:norm=pre
  - tcl-paper:hypernetwork=none
  - tcl-paper:norm=pre,hypernetwork=none
split: validation
max-examples: 120
max-test-examples: 48
max-eval-examples: 0
epochs: 1
batch-size: 3
gradient-accumulation-steps: 1
max-new-tokens: 0
no-routing: true
final-only: true
output-dir: runs/tcl-paper-parts
