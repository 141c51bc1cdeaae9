# The other layers get the read ring and no cache.
name: Hot layers
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
vary:
  hot_layers: [0, 8, 16, 22, all]
