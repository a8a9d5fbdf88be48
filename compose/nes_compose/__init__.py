"""Runs a topology as containers: generates its Compose file, builds the image, and manages the cluster."""
