"""The worker process: its gRPC control plane, its Flight data plane, and their access control."""
