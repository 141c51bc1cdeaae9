# Does the wait for an answer grow with the rounds?
name: Ten rounds of conversation
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  context: 1024
  hot_layer_limit: 50%
vary:
  prefix_reuse: [on, off]
baseline: none
rounds: 10
max_tokens: 16
prompts:
  - I want to grow vegetables on a balcony. Where do I start?
  - Which of those need the least sun?
  - How often should I water them?
  - What goes wrong most often?
  - And what should I do in winter?
