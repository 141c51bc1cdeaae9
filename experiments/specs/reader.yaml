# mmap leaves caching to the kernel, so only the cgroup's limit makes this a fair comparison.
name: Reader
model: ibm-granite/granite-3.1-1b-a400m-instruct
memory_limit: 700M
base:
  context: 512
vary:
  reader: [direct, tensorstore, mmap]
baseline:
  reader: direct
