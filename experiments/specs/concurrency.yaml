# How much do concurrent requests gain from sharing each read?
name: Requests at once
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 256
  hot_layer_limit: 25%
vary:
  concurrency: [1, 2, 4, 8]
baseline: none
