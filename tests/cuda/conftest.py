# These need more than `make test` has. `make test-cuda` and `make test-gpu` name them.
collect_ignore = ["toolchain", "on_device", "on_simulation"]
