# Add one of your own as module:Class, from a file beside this one.
name: Cache policy
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
  hot_layer_limit: 40%
vary:
  policy: [frequency, lru]
baseline:
  policy: frequency
