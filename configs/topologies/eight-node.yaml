# Five small devices, two gateways and a server. Each device reaches both gateways.
#
#   source-node-1 ... source-node-5  -->  intermediate-node-1, intermediate-node-2  -->  sink-node
workers:
  - host: source-node-1:8080
    data_address: source-node-1:9090
    max_operators: 4
    downstream: ["intermediate-node-1:8080", "intermediate-node-2:8080"]

  - host: source-node-2:8080
    data_address: source-node-2:9090
    max_operators: 4
    downstream: ["intermediate-node-1:8080", "intermediate-node-2:8080"]

  - host: source-node-3:8080
    data_address: source-node-3:9090
    max_operators: 4
    downstream: ["intermediate-node-1:8080", "intermediate-node-2:8080"]

  - host: source-node-4:8080
    data_address: source-node-4:9090
    max_operators: 4
    downstream: ["intermediate-node-1:8080", "intermediate-node-2:8080"]

  - host: source-node-5:8080
    data_address: source-node-5:9090
    max_operators: 4
    downstream: ["intermediate-node-1:8080", "intermediate-node-2:8080"]

  - host: intermediate-node-1:8080
    data_address: intermediate-node-1:9090
    max_operators: 4
    downstream: ["sink-node:8080"]

  - host: intermediate-node-2:8080
    data_address: intermediate-node-2:9090
    max_operators: 4
    downstream: ["sink-node:8080"]

  - host: sink-node:8080
    data_address: sink-node:9090

allow_source_placement:
  - source-node-1:8080
  - source-node-2:8080
  - source-node-3:8080
  - source-node-4:8080
  - source-node-5:8080

allow_sink_placement:
  - sink-node:8080
