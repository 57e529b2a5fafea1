"""Every format that has a dtype, for the tests that go through them all."""

from collective.formats import NAMES, numpy_dtype

DTYPES = {format: numpy_dtype(format) for format in NAMES.values()}
FORMATS = {dtype: format for format, dtype in DTYPES.items()}
