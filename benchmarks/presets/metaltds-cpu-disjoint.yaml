# peft-tcl benchmark --config benchmarks/presets/metaltds-cpu-disjoint.yaml
#
# MetaLTDS, its three ablations and AdapterCL track the state of three SGD services of different domains, on a CPU.
# For both methods, this rate gave a lower loss than 3e-3 on the validation dialogues of music_2.
data: sgd15
model: distilbert/distilgpt2
tasks: [media_2, ridesharing_1, weather_1]
method:
  - metaltds:router-encoder=none
  - adaptercl:bottleneck-size=100
  - metaltds:router-encoder=none,meta-steps=0
  - metaltds:router-encoder=none,masks=false
  - metaltds:router-encoder=none,memory-sampling=random
learning-rate: 1e-2
max-examples: 60
max-eval-examples: 0
memory-size: 30
max-steps: 120
batch-size: 1
max-new-tokens: 80
no-routing: true
output-dir: runs/metaltds-cpu-disjoint
