# peft-tcl benchmark --config benchmarks/presets/metaltds-disjoint13.yaml
#
# The disjoint-domain setup of the MetaLTDS paper (Xu et al. 2023), for one GPU: three seeds in the order of its Table 4.
# The MetaLTDS method itself is not in this package yet. This runs the paper's adapter baseline, which it calls ToDCL,
# and TCL, which it does not have.
data: disjoint13
mode: e2e
model: openai-community/gpt2
method:
  - adaptercl:bottleneck-size=100
  - tcl-paper
orders: 3
shuffle: none
learning-rate: 6.25e-3
lr-scheduler-type: constant
# The paper states no epochs or batch size. These are the TCL paper's.
epochs: 10
batch-size: 10
gradient-accumulation-steps: 8
exact: true
scorer: todcl
output-dir: runs/metaltds-disjoint13
