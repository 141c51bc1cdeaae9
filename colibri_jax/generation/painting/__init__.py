"""Requests to an image model: from a prompt and pictures to a job, and the scheduler that runs one job at a time."""
