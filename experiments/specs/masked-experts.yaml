# What does the model lose without some of its experts, and how much less does it read? It need not fit in memory.
name: Masked experts
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 512
  hot_layer_limit: 50%
vary:
  masked_experts: ["12:0-7", "all:0-3", "all:0-15"]
baseline: none
