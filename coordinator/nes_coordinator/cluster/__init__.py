"""The coordinator's connections to workers: control calls, result channels and file transfer."""
