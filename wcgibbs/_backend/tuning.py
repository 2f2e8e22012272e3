"""Every threshold that trades one form of a kernel for another. None changes an answer.

They were measured with jax 0.10.2 on x86 CPUs. After changing one, run the benchmarks.
"""

# Passes over the data (`cpu_map_reduce.py`).
SERIAL = 24  # In lanes, so many terms added one by one cost less than a further reduction.
LONG_PASS = 2**15  # From here a library reduction of the partial results repays its start-up.
PASS_BLOCK = 2**18  # Keeps the partial results in cache.
UNROLL_BUDGET = 270  # LLVM unrolls up to 300 instructions, and ours is an estimate.
VECTOR = 8  # Unless a strip's length is a multiple of this, a pass is six times slower.
ROUND_SIZE = 64  # The shortest row that is vectorised. A pass over a multiple wastes nothing.

# XLA makes about one fusion of so few small operations anyway (`stretches.py`).
MIN_STRETCH = 10

# Lanes (`lanes.py`).
LANE_CHUNK = 2**18  # The atoms of all the lanes that are solved together stay in cache.
LONG_LANE = 512  # From this many atoms, a pass costs more than the scalar work around it.

# First guesses, from every so many atoms.
SAMPLE = 2**15
MIN_STRIDE = 7  # A denser sample costs more than the pass that it saves.

# From here, a pass to see that the weights are equal repays compiling the unweighted solve too.
EQUAL_WEIGHTS = 2**16

# Up to here, a masked reduction for each group is faster than one scatter.
FEW_GROUPS = 8

# Sweeps.
MIN_RADII = 3  # Binning costs about this many solves.
MIN_COMPRESSION = 4  # Below this many atoms for each binned one, the solves cost no more.
IN_TURN = 2048  # On so few, a loop over radii is as fast as lanes, and compiles as one kernel.
MIN_CUTS = 6  # The least radii for the passes that find many quantiles at once,
MIN_ATOMS_A_CUT = 16  # whose tables must not dwarf the data.
BIN_RUN = 2**16  # So many atoms are counted exactly in float32, weights and all.

# On an accelerator a block must dwarf the cost of launching its kernels, but not fill the memory.
ACCELERATOR_BLOCK = 2**24

# The numbers in a block of a stream: on CPU, where they stay in cache, and on an accelerator.
STREAM_BLOCKS = 2**18, 2**26

# Not a matter of speed: XLA numbers entries with 32-bit integers unless x64 is on.
MAX_INDEX = 2**31 - 1
