# The two-node topology as two processes on one machine:  localhost:8181 --> localhost:8080
#
#   nes-worker --grpc=localhost:8181 --data_address=localhost:9191
#   nes-worker --grpc=localhost:8080 --data_address=localhost:9090
workers:
  - host: localhost:8181
    data_address: localhost:9191
    max_operators: 4
    downstream:
      - localhost:8080

  - host: localhost:8080
    data_address: localhost:9090

allow_source_placement:
  - localhost:8181

allow_sink_placement:
  - localhost:8080
  - localhost:8181
