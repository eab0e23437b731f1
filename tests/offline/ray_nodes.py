"""A Ray cluster on loopback. Prints its address, and ends when its input does.

Its argument is the number of nodes to begin with. Each line of its input names the cache folder
of one more.
"""

import os
import sys

from rudatune.offline.fleet.cluster import LOCAL_NODE, stay_on_loopback, without_api_server

if __name__ == "__main__":
    stay_on_loopback()
    from ray.cluster_utils import Cluster

    with without_api_server():
        cluster = Cluster()
        for _ in range(int(sys.argv[1])):
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", **LOCAL_NODE)
        print(f"address {cluster.address}", flush=True)
        for name in sys.stdin:  # with a folder of its own, so that it shares no device lock
            os.environ["RUDATUNE_CACHE_DIR"] = name.strip()
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", **LOCAL_NODE)
    cluster.shutdown()
