"""Throughput of the cases in cases.py against baselines and matmuls, as a Markdown table.

python benchmarks/speed.py [PATTERN] [--repeats 3]
"""

import argparse
import os
import re
import statistics
import time

# NumPy reads these variables on import. They would force a slower BLAS kernel in scikit-learn.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import torch
from cases import CASE_FACTORIES, IS_CUDA, Case

_COOLDOWN_SECONDS = 0.15  # Idle worker threads spin briefly, which would slow the next measurement.


def measure_seconds(function):
    time.sleep(_COOLDOWN_SECONDS)
    start_time = time.perf_counter()
    function()
    if IS_CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def benchmark_case(case_name, case: Case, repeats):
    """Return the table row for `case`. Of its baselines, only the fastest is timed repeatedly."""
    workloads = {"package": case.run_package, **case.baselines}
    if case.run_matmuls:
        workloads["matmuls"] = case.run_matmuls
    case.run_package()  # Warm-up.
    timings = {name: [measure_seconds(function)] for name, function in workloads.items()}
    fastest_baseline = min(case.baselines, key=timings.get)
    repeated_names = (workloads.keys() - case.baselines.keys()) | {fastest_baseline}
    for _ in range(repeats - 1):  # Interleaved, so that load fluctuations affect all workloads.
        for name in repeated_names:
            timings[name].append(measure_seconds(workloads[name]))
    median_seconds = {name: statistics.median(seconds) for name, seconds in timings.items()}
    package_seconds = median_seconds["package"]
    speedups = ", ".join(
        f"{median_seconds[name] / package_seconds:.1f}× {name}"
        for name in sorted(case.baselines, key=median_seconds.get)
    )
    matmul_fraction = "–"
    if case.run_matmuls:
        matmul_fraction = f"{median_seconds['matmuls'] / package_seconds:.0%}"
    throughput = float(f"{case.sample_count / package_seconds:.3g}")
    return f"| {case_name} | {throughput:,.0f} | {speedups} | {matmul_fraction} |"


def print_table(case_factories, repeats):
    device = torch.cuda.get_device_name() if IS_CUDA else torch.backends.cpu.get_cpu_capability()
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Case | Samples per second | Speedup over the baselines | Time in matmuls |")
    print("|:--|--:|:--|--:|")
    for name, make_case in case_factories.items():
        torch.manual_seed(0)
        print(benchmark_case(name, make_case(), repeats), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases that match")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    selected_factories = {
        name: factory
        for name, factory in CASE_FACTORIES.items()
        if re.search(options.pattern, name)
    }
    print_table(selected_factories, options.repeats)


if __name__ == "__main__":
    main()
