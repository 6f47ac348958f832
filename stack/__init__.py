"""The real servers without Docker, on loopback and free ports: for `make stack`, tests and benchmarks."""
