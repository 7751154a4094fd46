"""The parts of the reader of CSV and other delimited text, in the order that a file meets them.

- `text` unpacks and decodes the file, in chunks of whole lines.
- `dialect` says how cells are separated and quoted, cuts the chunks between rows, and drops what lies under the table.
- `layout` and `header` find the column names and the first row of data.
- `summary_rows` finds the totals and means under the data.
- `parser` has polars turn each chunk into numbers, and says where a bad cell is.
"""
