"""Opens each kind of input as a `RowSource`: named columns of raw values, in batches."""
