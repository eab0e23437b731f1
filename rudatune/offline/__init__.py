"""Tuning outside the program that needs the results: all that `rudatune tune` and `bench` do.

    from rudatune.offline.selection import select_jobs
    from rudatune.offline.tuning import tune_all

    for position, result in tune_all(select_jobs(["resnet50"], operations=["dgrad"])):
        print(position, result.error or result.decision)

`recording` writes a program's misses to a file. `selection` turns such files, problem lists and
networks into `jobs`, which `tuning` tunes here, `fleet` tunes on a cluster, and `bench` times.
"""
