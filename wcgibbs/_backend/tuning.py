"""The thresholds at which one implementation is chosen over another, for speed.

They do not change what is computed, but they can change the last digits of a result: they set the
order of sums, a solver's first guess, and whether a sweep is solved exactly or on binned atoms (to
within `Binned.tolerance`). They were measured with jax 0.10.2 on x86 CPUs. After changing one, run
the benchmarks.
"""

# Passes over the data (`cpu_map_reduce.py`).
SERIAL = 24  # In lanes, adding this many terms one by one costs less than another reduction.
LONG_PASS = 2**15  # From this size, XLA's library reduction is worth its start-up time.
PASS_BLOCK = 2**18  # Blocks of this many numbers keep the partial results in cache.
UNROLL_BUDGET = 270  # LLVM unrolls up to 300 instructions, and our count is only an estimate.
VECTOR = 8  # Unless a strip's length is a multiple of this, a pass is six times slower.
ROUND_SIZE = 64  # A short array of a multiple of this length needs no padding.

# Lanes (`lanes.py`).
LANE_CHUNK = 2**18  # Lanes are solved in chunks of this many atoms, which stay in cache.
LANE_STATE = 56  # A solver also holds about this many numbers for each lane.
FEW_ATOMS = 12  # Up to this many, comparing every pair of atoms costs less than a search.

# A first guess on a large array comes from a strided sample of its atoms.
SAMPLE = 2**15  # About how many atoms the sample holds.
MIN_STRIDE = 7  # A denser sample costs more than the pass that it saves.

# From this many atoms, testing for equal weights is worth also compiling the unweighted solver.
EQUAL_WEIGHTS = 2**16

# Up to this many groups, a masked reduction for each one is faster than a scatter.
FEW_GROUPS = 8

# Sweeps over many radii.
SWEEP_LOOP_ATOMS = 2**12  # From this many atoms, derivatives are taken one radius at a time,
SWEEP_LOOP_TERMS = 2**20  # provided that the atoms times the radii come to this many.
MIN_RADII = 3  # Binning the atoms costs about as much as this many solves.
MIN_COMPRESSION = 4  # Binning must shrink the atoms by this factor to be worth its cost.
MIN_CUTS = 6  # From this many radii, their quantiles are found together, in shared passes.
MIN_ATOMS_A_CUT = 16  # With fewer atoms for each radius, those passes' tables outgrow the data.
BIN_RUN = 2**16  # A float32 histogram adds up this many atoms exactly, even if they are weighted.

# On an accelerator, a block must take far longer than launching its kernels, yet fit in memory.
ACCELERATOR_BLOCK = 2**24

# How many numbers a block of a `Stream` holds: on CPU, to stay in cache, and on an accelerator.
STREAM_BLOCKS = 2**18, 2**26
SEARCHED_BLOCKS = 12  # On an accelerator, a search reads blocks this many times as large.

# This is a hard limit: unless x64 is on, XLA indexes arrays with 32-bit integers.
MAX_INDEX = 2**31 - 1
