"""What the choice of a loop's form assumes of a data-centre card, in seconds. All are estimates."""

LAUNCH = 2.5e-6  # of a kernel that depends on the one before, in a graph
READ_BACK = 1e-5
GRID_STEP = 2e-6  # a barrier across the grid, and the loads from L2 that follow it
GROUP_STEP = 1e-7  # the same within a group
OPERATION = 1.5e-9  # in one thread, which mostly waits for the one before
BUSY_THREADS = 384  # on one multiprocessor, beyond which they wait for each other
UNIT_BYTE, UNIT_FLOP = 1e-11, 1e-11  # on one multiprocessor
DEVICE_BYTE = 5e-13
CACHED_BYTES = 128 << 10  # that stay in a multiprocessor's L1 cache
