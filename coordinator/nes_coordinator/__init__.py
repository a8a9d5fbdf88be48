"""Compiles SQL to placed plans, deploys the plans on workers and supervises their execution."""
