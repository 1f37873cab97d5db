"""Interleaved measurement, so that a load spike on the machine affects all jobs equally."""

import statistics
import time


def measure_interleaved(runs, repeats):
    """Return the median metrics of each entry of `runs`, a function that returns a dictionary."""
    results = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {
        name: {
            key: statistics.median(repeat_results[name][key] for repeat_results in results)
            for key in metrics
        }
        for name, metrics in results[0].items()
    }


def measure_seconds(job):
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def measure_median_seconds(jobs, repeats, calls=1):
    """Time each job. A short job needs several `calls` per repeat to warm the CPU cache."""
    durations = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            durations[name] += [measure_seconds(job) for _ in range(calls)]
    return {name: statistics.median(job_durations) for name, job_durations in durations.items()}
