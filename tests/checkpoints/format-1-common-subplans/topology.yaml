workers:
  - host: source-node:8080
    data_address: source-node:9090
    downstream: [sink-node:8080]
  - host: sink-node:8080
    data_address: sink-node:9090
allow_source_placement: [source-node:8080, sink-node:8080]
allow_sink_placement: [sink-node:8080]
