"""Type aliases for the NumPy arrays that modules exchange."""

import numpy as np
from numpy.typing import NDArray

ByteArray = NDArray[np.uint8]
BoolArray = NDArray[np.bool_]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
Int64Array = NDArray[np.int64]
HashArray = NDArray[np.uint64]
IdArray = NDArray[np.int32]
