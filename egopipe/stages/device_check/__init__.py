"""`doctor --gpu`: small models on a device, on every fast path, beside float32 on the CPU."""
