# A gateway beside the sensors, and a server:  edge --> server
workers:
  - host: edge:8080
    data_address: edge:9090
    downstream:
      - server:8080

  - host: server:8080
    data_address: server:9090

allow_source_placement:
  - edge:8080

allow_sink_placement:
  - server:8080
