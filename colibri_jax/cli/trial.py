"""The process that `colibri ablate` starts for each trial: a job from one file, and its row into another."""

import sys
from pathlib import Path

import msgspec

from colibri_jax.cli.process import prepare_process
from colibri_jax.lab.ablations.trial import Job, run_job

if __name__ == "__main__":
    prepare_process(quiet=True)
    job, row = map(Path, sys.argv[1:])
    row.write_bytes(msgspec.json.encode(run_job(msgspec.json.decode(job.read_bytes(), type=Job))))
