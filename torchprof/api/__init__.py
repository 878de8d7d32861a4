"""The ways in: Profiler, profile_model, regions and the wrappers."""
