import os

from hypothesis import HealthCheck, settings

# Kernels skip bounds checks in production, but not in the tests. Worker processes inherit the variable.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
# No test may send telemetry or query a cloud's metadata service, even if it imports a library directly.
os.environ.update(ORT_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")

_COMMON_SETTINGS = {
    "deadline": None,
    "database": None,
    "derandomize": True,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=100, **_COMMON_SETTINGS)
settings.register_profile("exhaustive", max_examples=2000, **_COMMON_SETTINGS)
settings.load_profile("quick")
