#!/usr/bin/env bash
# sbatch mtdist.sbatch SOURCE... --cohort DIR --workers N [other options of `mtdist run`]
#
# This job holds the command and its scheduler. The workers are jobs that it submits and cancels.
# It inherits your environment, so activate the one with mtdist first.

#SBATCH --job-name=mtdist
#SBATCH --output=mtdist-%j.log
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=12:00:00
# Two minutes before the wall time, the run writes its tables and cancels its workers.
#SBATCH --signal=B:TERM@120

# exec, so that the signal reaches mtdist.
exec mtdist run --cluster slurm --wait 14400 "$@"
