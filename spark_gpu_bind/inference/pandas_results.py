"""Before Spark 4.1, results must be pandas objects. These hold the Arrow data as it is.

Converted, a NaN could become a null and a null a NaN, and each number of an array a Python object.
"""

from typing import Any

import pandas as pd
import pyarrow as pa


class _Finished(pd.arrays.ArrowExtensionArray):  # type: ignore[misc]
    def map(self, mapper: object, na_action: object = None) -> "_Finished":
        """Spark maps nested values to what Arrow can read, which these already are."""
        return self


def to_pandas(array: pa.Array) -> Any:
    if not pa.types.is_struct(array.type):
        return pd.Series(_Finished(array), copy=False)
    fields = zip(array.type, array.flatten(), strict=True)
    return pd.DataFrame({field.name: _Finished(values) for field, values in fields}, copy=False)
