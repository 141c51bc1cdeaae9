"""Read and change what happens within a pass: recordings, edits and the logit lens.

Each is a tap of the engine, and runs on the thread that steps it. What they hold meanwhile is drawn from the budget.
"""
