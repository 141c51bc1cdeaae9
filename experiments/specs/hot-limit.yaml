# The planner fills each limit: the dense parts first, then a cache of experts.
name: Hot limit
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
vary:
  hot_layer_limit: [25%, 50%, 75%, 100%]
