"""Measure the engine: benchmarks, ablations and the analysis of traces.

Each trial of an ablation is a fresh process, so that none inherits another's memory. Its result is appended to the run
folder when it ends, and reports are computed from that folder alone. Analysing a trace needs no model. Nothing here
prints: results are objects that the command line or a notebook displays.
"""
