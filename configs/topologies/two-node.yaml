# An edge device and a server:  source-node --> sink-node
#
# The device has capacity for a filtered aggregation, but not for much more, so that larger queries
# are split between the two workers.
workers:
  - host: source-node:8080
    data_address: source-node:9090
    max_operators: 4
    downstream:
      - sink-node:8080

  - host: sink-node:8080
    data_address: sink-node:9090

allow_source_placement:
  - source-node:8080

allow_sink_placement:
  - sink-node:8080
  - source-node:8080
