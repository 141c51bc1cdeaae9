"""What to compute next: jobs, their scheduler, sampling, speculation and prefix reuse. Start at `scheduler.py`.

All of it belongs to the one thread that calls `Scheduler.step`: the caller's in the library, and the main one in the
server. Other threads may make a job, submit it, cancel it, and read the tokens that an answer has picked.
"""
