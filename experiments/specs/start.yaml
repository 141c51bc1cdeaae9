# cold: nothing in the page cache. warm: the store is there. hot: after a request, too.
name: Cold, warm and hot start
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
  hot_layer_limit: 75%
vary:
  reader: [direct, mmap]
  cache: [cold, warm, hot]
grid: true
baseline: none
