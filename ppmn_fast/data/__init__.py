"""Pictures, the benchmarks and their protocols, and users' own sets."""
