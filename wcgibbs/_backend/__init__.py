"""The code that depends on the device or on XLA: reductions, sharding, tuning and workarounds."""
