# How long a context does one budget afford? Each rung really fills it, twice, which takes long.
name: Context ladder
model: ibm-granite/granite-3.1-1b-a400m-instruct
base:
  memory: 1G
vary:
  prompt_tokens: [2048, 4096, 8192, 16384, 32768]
baseline: none
max_tokens: 16
repeats: 1
