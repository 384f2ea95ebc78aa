# peft-tcl benchmark --config benchmarks/presets/metaltds-cpu-blurry.yaml
#
# MetaLTDS and AdapterCL on the API calls of three pairs of blurry16, at the rate of metaltds-cpu-disjoint.
data: blurry16
mode: dst
tasks:
  - sgd_events+sgd_flights
  - sgd_events+sgd_rentalcars
  - sgd_homes+sgd_rentalcars
method:
  - metaltds:router-encoder=none
  - adaptercl:bottleneck-size=100
learning-rate: 1e-2
max-examples: 120
max-test-examples: 64
max-eval-examples: 0
memory-size: 50
epochs: 2
batch-size: 2
max-new-tokens: 0
no-routing: true
output-dir: runs/metaltds-cpu-blurry
