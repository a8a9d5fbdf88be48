# One worker runs everything. These are the addresses on which `nes-worker` listens by default.
workers:
  - host: localhost:8080
    data_address: localhost:9090

allow_source_placement:
  - localhost:8080

allow_sink_placement:
  - localhost:8080
