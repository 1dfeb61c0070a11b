"""`shardwright worker`: takes runs from a service, and runs them on this machine's devices."""
