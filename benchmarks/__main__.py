"""Run the named benchmarks, or all of them. The machine should otherwise be idle."""

import argparse

from benchmarks import commands, controllers, scaling
from benchmarks.archive import queries, writes
from benchmarks.archive.cluster import ArchiveCluster
from benchmarks.measure import compile_podgc
from benchmarks.population import POPULATIONS, Population
from tests.support.control_plane import ETCD_VERSIONS, ControlPlane
from tests.support.environment import scrub_environment

# Each table maps a benchmark's name on the command line to its function.
OFFLINE_BENCHMARKS = {"startup": commands.measure_startup, "planner": scaling.measure_planner}
BENCHMARKS_BY_POD_COUNT = {
    5_000: {
        "controller_size": scaling.measure_controller_size,
        "small_cluster": commands.measure_all_commands,
    },
    50_000: {
        "controller_size": scaling.measure_controller_size,
        "many_overrides": scaling.measure_many_overrides,
        "start_and_memory": controllers.measure_start_and_memory,
        "ways_to_list": controllers.measure_list_methods,
        "live": commands.measure_live_commands,
        "saved": commands.measure_file_commands,
        "namespace_annotations": controllers.measure_namespace_keep_delay,
        "unthrottled_rates": controllers.measure_unthrottled_rates,
        "default_rates": controllers.measure_default_rates,
        "reaction_and_cpu": controllers.measure_reaction_and_cpu,
    },
    150_000: {"controller_size": scaling.measure_controller_size, "relist": scaling.measure_relist},
}
ARCHIVE_BENCHMARKS = {
    "archive_rate": writes.measure_rate,
    "archive_delay": writes.measure_delay,
    "archive_large_logs": writes.measure_large_logs,
    "archive_queries_directory": queries.measure_directory_queries,
    "archive_queries_s3": queries.measure_s3_queries,
    "archive_node_rules": writes.measure_node_rules,
    "archive_restart_and_cpu": writes.measure_restart_and_cpu,
}
NAMES = {"archive"}.union(OFFLINE_BENCHMARKS, *BENCHMARKS_BY_POD_COUNT.values(), ARCHIVE_BENCHMARKS)


def parse_options():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(sorted(NAMES)))
    parser.add_argument("--etcd", choices=ETCD_VERSIONS, default="3.5")
    parser.add_argument("--population", choices=POPULATIONS, default="varied")
    parser.add_argument(
        "--max-pods",
        type=int,
        default=max(BENCHMARKS_BY_POD_COUNT),
        help="skip the cluster sizes above this pod count (default: %(default)s)",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - NAMES:
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    if "archive" in options.names:
        options.names += ARCHIVE_BENCHMARKS
    return options


def select_benchmarks(benchmarks, names):
    """Return the functions in `benchmarks` that `names` selects. Empty `names` selects all."""
    return [function for name, function in benchmarks.items() if name in names or not names]


def run_cluster_benchmarks(options):
    selected_by_size = {
        size: selected
        for size, benchmarks in BENCHMARKS_BY_POD_COUNT.items()
        if size <= options.max_pods and (selected := select_benchmarks(benchmarks, options.names))
    }
    if not selected_by_size:
        return
    with ControlPlane(etcd=options.etcd) as plane:
        population = Population(plane, options.population)
        for size, selected in selected_by_size.items():
            population.expand_to(size)
            print(f"\n{size:,} pods, {options.population}, etcd {options.etcd}", flush=True)
            for benchmark in selected:
                benchmark(population)


def run_archive_benchmarks(options):
    if not (selected := select_benchmarks(ARCHIVE_BENCHMARKS, options.names)):
        return
    with ControlPlane(etcd=options.etcd) as plane, ArchiveCluster(plane) as cluster:
        print(f"\nThe archive, etcd {options.etcd}", flush=True)
        for benchmark in selected:
            cluster.clear()
            benchmark(cluster)


def main():
    scrub_environment()
    options = parse_options()
    compile_podgc()
    for benchmark in select_benchmarks(OFFLINE_BENCHMARKS, options.names):
        benchmark()
    run_cluster_benchmarks(options)
    run_archive_benchmarks(options)


if __name__ == "__main__":
    main()
