# What does keeping half of the weights on disk cost?
name: Tiering on against off
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
  hot_layer_limit: 50%
vary:
  tiering: [on, off]
quality: true
