name: A run of version 1
prompts:
- Why?
repeats: 1
grid: false
timeout_s: 3600.0
quality: true
base:
  model: checkpoints/tiny-v1
  max_tokens: 4
vary:
  hot_layers:
  - 0
  memory:
  - 1M
baseline: untiered
