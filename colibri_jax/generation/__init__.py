"""What to compute next: jobs, their scheduler, sampling, speculation and prefix reuse."""
