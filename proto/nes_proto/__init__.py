"""The wire format: protobuf messages, the plan codec and credentials."""
