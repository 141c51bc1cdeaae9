"""Check a GPU's bits and budgets against the CPU, and time it with the weights in each tier.

python -m experiments.gpu --out gpu.json [--peer llama.cpp/build/bin] [--device vulkan]

It takes at most eight minutes, and needs no network and no model: it writes random weights in the shape of
Qwen3-30B-A3B, with skewed routing. They take 19 GB of disk, and as much again until they are imported.

Each step is a fresh process, and each result is printed and saved as it comes. The status is 1 if a check failed, or
if a step with checks did not finish. A speed below its target is only reported.

`--rehearse` runs the same steps with a tiny model, on the emulated GPU or a software device. Its speeds mean nothing.
"""
