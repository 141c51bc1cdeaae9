# What does reading the next layer's likely experts early gain?
name: Prefetch
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
  hot_layer_limit: 40%
vary:
  prefetch: [off, on]
baseline:
  prefetch: off
