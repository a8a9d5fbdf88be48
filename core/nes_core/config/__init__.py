"""Settings, profiles and the YAML files that contain them."""
