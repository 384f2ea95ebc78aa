# peft-tcl benchmark --config benchmarks/presets/fair.yaml
#
# Eight methods on four SGD services, with one base and the same steps. The rates were chosen on restaurants_2.
data: sgd15
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [services_4, hotels_4, services_3, hotels_3]
method:
  - tcl:router-encoder=none
  - warmstart:router-encoder=none
  - adaptercl:learning-rate=1.5e-2
  - tcl-paper:gradient-accumulation-steps=1,batch-size=8,learning-rate=1.5e-2
  - metaltds:learning-rate=1e-2,router-encoder=none
  - finetune:learning-rate=3e-4
  - replay:learning-rate=3e-4
  - multi:learning-rate=3e-4
orders: 3
max-steps: 60
max-eval-examples: 0
max-new-tokens: 80
final-only: true
no-routing: true
output-dir: runs/fair
