import gc

from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that no core is idle at the end."""
    items.sort(key=lambda item: item.originalname != "test_on_real_spark")
    gc.freeze()  # Otherwise every full collection would scan all of torch.
