"""Random faults under load, on the real stack: `make chaos`."""
